"""Finds what keeps this process alive after its script has ended, and the signs that it is meant to."""

import os
import re
import threading
from typing import NamedTuple

from ..runtime import stacks, state, user_code
from ..runtime.user_code import Line
from ..system import activity, interpreter, processes, standard_frames, tcp
from . import workers
from .rank_waits import BackwardThreads

THREAD, TASK, CHILD, HANDLER = "thread", "executor's task", "child process", "exit handler"
# Calls that have no frame of their own, and wait for something from outside the job.
_READS_A_KEY = re.compile(r"\binput\(|\bstdin\b")
_WAITS_FOR_REQUESTS = re.compile(r"\b(recv\w*|select|poll|run_forever|run_until_complete|sigwait\w*|pause)\(")


class Leftover(NamedTuple):
    """A thread, an executor's task, a child process or an exit handler that the exit waits for."""

    kind: str
    name: str
    stack: list[Line]  # empty if it is not known
    native_id: int  # of its thread, which for a child is its pid

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}".rstrip()


class Leftovers:
    """One look at what is left of this process. It is slow, as it lists all processes."""

    def __init__(self) -> None:
        frames, main = stacks.scripts_frames(), threading.main_thread()
        known = {ident: each for ident, each in interpreter.python_threads().items() if ident in frames}
        self._threads = {each: stacks.lines(frames[each.ident or 0]) for each in known.values() if each is not main}
        self._children = workers.stacks_of_all()
        self.waited_for = self._find(standard_frames.since_the_fork(stacks.lines(frames.get(main.ident or 0))))

    def _find(self, main: list[Line]) -> list[Leftover]:
        if any(user_code.owner(line.file) == user_code.OURS for line in main):
            return []  # Our own waits have their own limits.
        if standard_frames.joins_children_at_exit(main):
            return [self._child(CHILD, pid) for pid in interpreter.child_pids(with_daemons=False) if not _is_gone(pid)]
        if not standard_frames.joins_threads_at_exit(main):
            return [Leftover(HANDLER, "", main, os.getpid())]
        found = []
        for thread, stack in self._threads.items():
            if not thread.daemon and not standard_frames.is_idle_in_an_executor(stack):
                kind = TASK if standard_frames.runs_for_an_executor(stack) else THREAD
                own = Leftover(kind, ("in " if kind == TASK else "") + repr(thread.name), stack, thread.native_id or 0)
                is_manager = standard_frames.manages_an_executors_processes(stack)
                found += (self._tasks_in_children() or [own._replace(kind=TASK)]) if is_manager else [own]
        return sorted(found, key=lambda each: not _has_users_code(each.stack))

    def _child(self, kind: str, pid: int) -> Leftover:
        name = f"in process {pid}" if kind == TASK else str(pid)
        return Leftover(kind, name, self._children.get(pid, [[]])[0], pid)

    def _tasks_in_children(self) -> list[Leftover]:
        return [self._child(TASK, pid) for pid, (main, *_) in self._children.items() if workers.has_a_task(main)]

    @property
    def waits_for_a_disk(self) -> bool:
        """Whether a file is being flushed. A network file system may take long over that, while no counter moves."""
        return any(activity.waits_for_a_disk(f"/proc/{each.native_id}") for each in self.waited_for)

    @property
    def may_be_the_program(self) -> bool:
        """Whether the script may have ended only after starting its real work: a thread that trains, or a server."""
        if any(_READS_A_KEY.search(_native_call(each.stack)) for each in self.waited_for):
            return True
        if all(each.kind == HANDLER for each in self.waited_for):
            return False
        trainers = {state.current.training_thread, *state.current[BackwardThreads]}
        return any(thread.ident in trainers for thread in self._threads) or self._serves()

    def _serves(self) -> bool:
        everything = [*self._threads.values(), *(stack for each in self._children.values() for stack in each)]
        # Libraries keep event loops on daemon threads, which say nothing about the script.
        scripts = [*(each.stack for each in self.waited_for), *filter(_has_users_code, everything)]
        if any(map(standard_frames.accepts_connections, everything)) or any(map(_waits_for_requests, scripts)):
            return True
        hides_a_program = any(map(standard_frames.waits_for_a_subprocess, scripts))
        unseen = [each.pid for each in processes.descendants() if each.pid not in self._children]
        return (hides_a_program or not all(each.stack for each in self.waited_for)) and tcp.is_any_listening(unseen)

    @property
    def is_deadlocked(self) -> bool:
        """Whether all that the exit waits for, and all of the user's other code, waits with no timeout for a lock.

        That includes a queue, an event and a join. A thread that sleeps or polls may yet end by itself.
        """
        if any(pid not in self._children and not _is_gone(pid) for pid in interpreter.child_pids()):
            return False  # A child whose stack is not known may yet release the lock.
        waiting = {each.native_id: each.stack for each in self.waited_for}
        waiting |= {each.native_id or 0: stack for each, stack in self._threads.items() if _has_users_code(stack)}
        for pid, (main, *others) in self._children.items():
            if any(map(_has_users_code, others)):
                return False
            waiting |= {pid: main} if _has_users_code(main) else {}
        return all(
            stack and (processes.waits_with_no_timeout(thread) or standard_frames.reads_from_a_queue(stack))
            for thread, stack in waiting.items()
        )


def _is_gone(pid: int) -> bool:
    return processes.state_of(pid) == "gone"


def _has_users_code(stack: list[Line]) -> bool:
    return any(user_code.owner(line.file) == user_code.USER for line in stack)


def _native_call(stack: list[Line]) -> str:
    """Returns the source of the innermost line, or an empty string if that line is in the standard library."""
    return user_code.as_place(stack[0]).source if stack and user_code.owner(stack[0].file) != user_code.STANDARD else ""


def _waits_for_requests(stack: list[Line]) -> bool:
    is_a_pools = standard_frames.manages_an_executors_processes(stack)
    return not is_a_pools and bool(
        standard_frames.waits_for_sockets(stack) or _WAITS_FOR_REQUESTS.search(_native_call(stack))
    )
