"""Starts this rank's monitor: a shell that blocks on a socket, and runs `post_mortem.py` if the rank dies.

A rank that exits normally sends "bye", and the shell just exits. Any other line, such as faulthandler's output, or the
closing of the socket starts the post-mortem. The waiting shell costs almost nothing. It is not a child of the rank, so
the script's own `wait` calls do not see it.
"""

import contextlib
import fcntl
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from typing import Any

from .. import settings
from ..report.schema import Report
from ..runtime import stacks, state, user_code
from ..runtime.between_features import RescueStatus
from ..runtime.job import Job
from ..runtime.records import RNG_BYTES, STATE_FILE, STEP_BYTES, STEP_FILE, Exit
from ..runtime.user_code import Folders
from ..shutdown import alerts, failure, policy, sequence
from ..shutdown.sequence import Phase
from ..store import keys
from ..store.client import StoreLost
from ..store.gather import Gather
from ..store.job_store import JobStore
from ..system import background, interpreter, processes, signal_log, signals, sigterm
from ..system.clock import wait_until
from ..system.memory_file import MemoryFile
from . import pending_command
from .growth import HOST, History

# A dead process's exit status is in /proc only until its parent has reaped it, so the shell reads that at once.
_SHELL = """\
trap '' HUP INT TERM USR1 USR2 PIPE
pid=$1; shift; exec 9<&0
{
  read -r first; [ "$first" = bye ] && exit
  { read -r stat <"/proc/$pid/stat"; echo >&0; } 2>/dev/null
  exec "$@" "$first" "$stat"
} <&9 9<&- &
"""
_POST_MORTEM = """\
import sys
*sys.path[:], descriptors, first, stat = sys.argv[1:]
from safe_accelerate.failures.post_mortem import main
main(descriptors, first, stat)
"""
_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# A stack is useful only within the step in which it was sampled, so it is sampled less often while steps advance.
_UPDATE_SECONDS, _SECONDS_WHILE_STEPPING = 1.0, 5.0
_MEMORY_SECONDS = 10  # An OOM kill counts as the cause if it happened within this many seconds.
_FAILURE_SECONDS = 8.0  # for a dead peer's monitor to report, on a host that may be short of memory

_open: list[socket.socket] = []


class Monitor:
    """The rank's side of the monitor: its end of the socket, and the in-memory file that the post-mortem reads."""

    def __init__(self) -> None:
        self.why_off: str | None = None
        self.is_reported = False
        self.oom_kills: deque[int | None] = deque(maxlen=_MEMORY_SECONDS)  # one for each second
        self._socket: socket.socket | None = None
        self._file: MemoryFile | None = None
        self._known: dict[str, Any] = {}
        self._updated_at, self._step = time.monotonic(), 0
        self._is_listening = self._is_holding = False

    def start(self) -> None:
        """Starts the shell, unless it has been started already.

        If it cannot run here, `why_off` is set to the reason.
        """
        if self._socket or self.why_off:
            return
        self.oom_kills.append(processes.oom_kills())
        signal_log.note_handled_signals()
        if not (why_off := _why_not_here()):
            try:
                self._start()
            except (OSError, subprocess.SubprocessError) as error:
                signals.reraise_from_handler(error)
                why_off = f"it could not be started ({error})"
        self.why_off = why_off

    def _start(self) -> None:
        with contextlib.ExitStack() as passed:
            self._file, step = MemoryFile(STATE_FILE), MemoryFile(STEP_FILE)
            passed.callback(step.close)
            os.ftruncate(step.descriptor, STEP_BYTES + RNG_BYTES)
            state.current.share_with_monitor(memoryview(mmap.mmap(step.descriptor, 0)))
            ours, theirs = socket.socketpair()
            passed.enter_context(theirs)
            kept = [self._file.descriptor, step.descriptor]
            with signals.suppress(AttributeError, OSError):
                kept.append(os.pidfd_open(os.getpid()))
                passed.callback(os.close, kept[-1])
            kept = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 10) for each in kept]  # The shell uses descriptor 9.
            for each in kept:
                passed.callback(os.close, each)
            python = [
                sys.executable,
                "-S",
                f"-Xutf8={sys.flags.utf8_mode}",  # It has to encode paths as this process does.
                "-c",
                _POST_MORTEM,
                _PACKAGES,
                *map(str, sys.path),
                " ".join(map(str, kept)),
            ]
            env = {name: value for name, value in os.environ.items() if not name.startswith(settings.PREFIX)}
            output = [subprocess.DEVNULL if processes.is_read_by_this_job(each) else None for each in (1, 2)]
            shell = ["/bin/sh", "-c", _SHELL, "safe_accelerate monitor", str(os.getpid()), *python]
            options: dict[str, Any] = {"pass_fds": kept, "env": env, "start_new_session": True}
            subprocess.run(shell, stdin=theirs.fileno(), stdout=output[0], stderr=output[1], check=True, **options)
        _open[:] = [ours]
        sigterm.start_logging(ours.fileno())
        self._socket = ours  # This is set last, because the watchdog thread takes it to mean that the monitor is ready.
        interpreter.before_abrupt_exit(self._on_abrupt_exit)
        self.update(in_full=True)

    def update(self, in_full: bool = False) -> None:
        """Writes the rank's state to the file that the post-mortem reads, and starts holding SIGTERM if alerts need it.

        The stack is sampled only every few seconds, unless `in_full` is set.
        """
        rank, now, file = state.current, time.monotonic(), self._file
        seconds, step, self._step = now - self._updated_at, self._step, rank.step
        if in_full or seconds >= (_UPDATE_SECONDS if step == self._step else _SECONDS_WHILE_STEPPING):
            self._updated_at = now
            self.oom_kills += [processes.oom_kills()] * int(min(seconds, _SECONDS_WHILE_STEPPING))
            stack = stacks.stack_of(rank.training_thread)
            row = stacks.own_row("", user_code.place(stack), stacks.phase_of(stack))
            ours = {name: value for name, value in os.environ.items() if name.startswith(settings.PREFIX)}
            self._known = {"row": row, "folders": Folders.here(), "oom_kills": self.oom_kills[0], "env": ours}
            if not rank.job:  # `status` has no store through which to ask such a process.
                self._known |= {"stack": user_code.format_stack(stack), "settings": settings.current.in_words()}
        if not (file and self._socket):
            return
        has_alerts = rank.callbacks or settings.current.commands
        if has_alerts and rank.job and policy.may_act() and not self._is_listening:
            self._is_listening = True
            if background.Task(self._listen, is_loop=True).is_running:
                sigterm.hold()
        kinds = {channel.kind for channel in list(rank.job.groups.channels.values())} if rank.job else set()
        changing = {
            "member": rank.membership,
            "report_dir": str(settings.current.report_dir),
            "on_failure": settings.current.on_failure,
            "on_report": settings.current.on_report,
            "backends": sorted(kinds),
            "signal": stacks.signal_received(),
            "is_sigterm_logged": signal_log.is_logged(signal.SIGTERM),
            "holds_sigterm": sigterm.is_held(),
            "is_holding": self._is_holding,
            "is_reported": self.is_reported or rank.stop.report is not None,
            "hang": rank.hang_so_far,
            "memory": rank[History].on(HOST),
            "is_rescue_on": rank[RescueStatus].is_on,
        }
        with contextlib.suppress(ValueError):  # it has just been closed
            file.write(json.dumps(self._known | changing))

    def _listen(self) -> None:
        """Waits for a held SIGTERM, lets the alerts run, and then sends the SIGTERM that ends this rank.

        It runs on a background thread. A launcher terminates all ranks when one has died, and their callbacks and the
        ON_FAILURE command have to run first. The shell writes one byte to the socket once it has read the signal's log.
        """
        try:
            with contextlib.suppress(OSError):
                is_terminated = bool(self._socket and self._socket.recv(1))
                if is_terminated and (job := state.current.job):
                    self._alert_if_failed(job)
        finally:
            was_sent = sigterm.has_come_while_held()
            sigterm.stop_logging()  # if the shell has been killed, nobody would send the second SIGTERM
            if was_sent:
                os.kill(os.getpid(), signal.SIGTERM)

    def pass_on_sigterm(self) -> None:
        """Tells the shell of a held SIGTERM, since faulthandler logs nothing if a non-Python thread received it."""
        if not self._is_holding and (ours := self._socket) and sigterm.has_come_while_held():
            with contextlib.suppress(OSError):
                ours.send(b"SIGTERM\n", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def _alert_if_failed(self, job: Job) -> None:
        self._is_holding = True
        self.update()
        if (store := job.store) and (report := wait_for_a_cause(store, job.nearby_ranks)):
            policy.hear_of_failure(report, store)
        wait_until(lambda: not alerts.are_running())
        _wait_for_the_command()

    def _on_abrupt_exit(self, code: int) -> None:
        """Tells the monitor that `os._exit` was called, so that the exit is not mistaken for a kill."""
        if self is state.current[Monitor]:  # A forked child inherits this hook.
            is_known = self.is_reported or sequence.current().phase is Phase.EXITING or state.current.stop.report
            self.close("bye" if is_known else stacks.signal_received() or f"exit {code}")

    def close(self, last_word: str | None = "bye") -> None:
        """Sends `last_word` to the shell and closes the socket. Any word but "bye" starts the post-mortem.

        It first blocks while a dead peer's monitor on this host runs the ON_FAILURE command.
        """
        if self._socket:
            _wait_for_the_command()
        (ours, file), self._socket, self._file = (self._socket, self._file), None, None
        sigterm.stop_logging()
        with contextlib.suppress(OSError):
            if ours and last_word:
                ours.sendall(f"{last_word}\n".encode(), socket.MSG_NOSIGNAL)
        for each in (ours, file):
            if each:
                each.close()


def _wait_for_the_command() -> None:
    """Keeps this rank, and so its launcher, alive while a dead peer's monitor runs the ON_FAILURE command."""
    if settings.current.commands and (member := state.current.membership):
        pending_command.wait(member.launch)


def _why_not_here() -> str | None:
    """Returns why this process should have no monitor, or None if it can have one."""
    if sys.platform != "linux":
        return "it needs Linux"
    if os.getpid() == 1:
        return "this process is its container's first, which nothing outlives"
    if interpreter.is_interactive() or "RAY_RAYLET_PID" in os.environ:
        return "notebooks, prompts and Ray's workers are killed as a matter of course"
    handler = signal.getsignal(signal.SIGCHLD)
    if callable(handler) and not getattr(handler, "__module__", "").startswith("torch."):
        return "the script's SIGCHLD handler would notice its start"
    return None


def _dead_peers(store: JobStore, ranks: range) -> list[int]:
    """Returns the ranks on this host whose process has been reaped, although they never left the job."""
    snapshots = Gather(store, keys.SNAPSHOT).read(ranks).values()
    here = [each for each in snapshots if each["machine"] == processes.pid_namespace()]
    return [each["rank"] for each in here if not each["left"] and not os.path.exists(f"/proc/{each['pid']}")]


def wait_for_a_cause(store: JobStore, nearby_ranks: range) -> Report | None:
    """Returns the shared report of a failure that may be why this rank is ending, or None.

    It blocks for up to 8 s, but only while the job is stalled or a dead peer on this host may still be reported.
    """

    def is_settled() -> bool:
        report, has_stalled = store.get_many([keys.FAILURE, keys.HAS_STALLED])
        endings = Gather(store, keys.EXIT).read(dead := _dead_peers(store, nearby_ranks))
        may_have_failed = any(rank not in endings or Exit.of(endings[rank]).cause for rank in dead)
        return bool(report) or not (has_stalled or may_have_failed)

    with contextlib.suppress(StoreLost):
        wait_until(is_settled, _FAILURE_SECONDS)
        return failure.shared(store)
    return None


def start(*_event: object) -> None:
    """Starts the monitor if this process is a rank. Handles the GROUPS_CHANGED event."""
    if state.current.membership and not state.current.is_exiting and not interpreter.is_importing_for_a_parent():
        state.current[Monitor].start()


def on_launch(*_event: object) -> None:
    start()
    if (monitor := state.current[Monitor]).oom_kills:
        monitor.update(in_full=True)  # the device and the store are known by now


def on_tick(_job: Job | None) -> None:
    """Updates what the monitor knows. Handles the TICK and CHECK_IN events, on the watchdog thread."""
    if (monitor := state.current[Monitor]).oom_kills:
        monitor.update()
        monitor.pass_on_sigterm()


def on_shut_down() -> None:
    """Ends the monitor without a report, and removes the signal and exit hooks. Handles the SHUT_DOWN event."""
    state.current.pop(Monitor, Monitor()).close()
    signal_log.forget_handled_signals()
    interpreter.before_abrupt_exit(None)


def why_off() -> str | None:
    """Returns why the monitor could not be started, or None."""
    return state.current[Monitor].why_off


def _close_after_fork() -> None:
    """Closes the socket in a forked child. If the child kept it open, the shell would not see the parent die."""
    for each in _open:
        each.close()
    _open.clear()


def note_reported() -> None:
    """Tells the monitor that this rank reports its own error, so that the post-mortem makes no second report."""
    state.current[Monitor].is_reported = True
    state.current[Monitor].update()


def was_memory_short() -> bool:
    """Returns whether the kernel has OOM-killed a process of this cgroup in about the last 10 s."""
    samples = state.current[Monitor].oom_kills
    return bool(samples) and processes.oom_kills() != samples[0]


os.register_at_fork(after_in_child=_close_after_fork)
