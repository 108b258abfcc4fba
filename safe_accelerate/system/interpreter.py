"""CPython's internals: each thread's frame and error, all objects, whether the main thread runs, and the exit."""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import multiprocessing.util
import operator
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, NoReturn, cast

_SEMAPHORE_BYTES = 64

listed_threads: dict[int | None, threading.Thread] = vars(threading)["_active"]
run_exit_handlers = atexit._run_exitfuncs
_is_asked = False
_rank_function_errors: dict[int, BaseException] = {}  # by process
_abrupt_exit = os._exit
_before_abrupt_exit: Callable[[int], None] | None = None
_FIRST_PID = os.getpid()
_was_forked_during_an_exit = False


def outwards(frame: FrameType | None) -> list[FrameType]:
    """Returns the frame and then its callers. It is safe for another thread's frame."""
    steps: Iterable[Any] = itertools.chain([frame], itertools.repeat("f_back"))
    callers = itertools.accumulate(steps, getattr)
    return cast("list[FrameType]", _without_collecting(partial(list, itertools.takewhile(bool, callers))))


def caller_of(frame: FrameType) -> FrameType | None:
    """Returns `frame.f_back`. It is safe for another thread's frame."""
    return cast("FrameType | None", _without_collecting(partial(getattr, frame, "f_back")))


def locals_of(frame: FrameType) -> Any:
    """Returns `frame.f_locals`. It is safe for another thread's frame."""
    return _without_collecting(partial(getattr, frame, "f_locals"))


def python_threads() -> dict[int | None, threading.Thread]:
    """Returns the threads that `threading` knows of, by id, without its placeholders for foreign threads."""
    return {each.ident: each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}


def _in_one_call(*steps: Callable[[], Any]) -> list[Any]:
    """Runs native functions with no bytecode between them, so that no other thread runs meanwhile."""
    return list(map(operator.methodcaller("__call__"), steps))


def _without_collecting(function: Callable[[], Any]) -> Any:
    """Calls a native function that reads frames, with the collector off.

    Before Python 3.12 any allocation may collect, and a finalizer may let other threads run. `sys._current_frames`
    then deadlocks (gh-106883), and `f_back` or `f_locals` goes on with a frame that has been freed.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return function()
    try:
        was_on, _, found, _ = _in_one_call(gc.isenabled, gc.disable, function, gc.enable)
    except BaseException:
        gc.enable()
        raise
    if not was_on:
        gc.disable()
    return found


def current_frames() -> dict[int, FrameType]:
    """Returns the innermost frame of each other thread, by id."""
    found: dict[int, FrameType] = _without_collecting(sys._current_frames)
    # This thread's frames refer to the dictionary. That cycle would keep the script's tensors until a collection.
    found.pop(threading.get_ident(), None)
    return found


def current_error(thread: int) -> BaseException | None:
    """Returns the exception that the thread is handling, or None."""
    found = _without_collecting(sys._current_exceptions).get(thread)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


def instances_of(kinds: Iterable[object]) -> list[Any]:
    """Returns all objects tracked by the garbage collector whose type is exactly one of `kinds`.

    No other thread runs during the search. A thread that is building a tuple would raise SystemError if we referenced
    it.
    """
    everything: list[Any] = []
    fill = partial(everything.extend, itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    is_wanted = map(set(map(id, kinds)).__contains__, map(id, map(type, everything)))
    return list(_in_one_call(fill, partial(list, itertools.compress(everything, is_wanted)), everything.clear)[1])


@functools.cache
def _semaphore() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    libc = ctypes.PyDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    memory = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))  # never freed: the call may come as late as the exit
    libc.sem_init(memory, 0, 0)
    return libc, memory


def main_thread_has_run() -> bool:
    """Returns whether the main thread has run any Python code since the previous call.

    Its stack cannot tell: a loop that spends 99% of its time in `.item()` looks like a call that never returns. So the
    interpreter is asked to call libc's sem_post the next time that it runs, which the script cannot notice.
    """
    global _is_asked
    libc, memory = _semaphore()
    has_run = libc.sem_trywait(memory) == 0
    if has_run or not _is_asked:
        _is_asked = ctypes.pythonapi["Py_AddPendingCall"](libc.sem_post, memory) == 0
    return bool(has_run)


class ExitHook:
    """Calls `action` at exit, after the script's exit handlers, with the script's uncaught error or None."""

    def __init__(
        self,
        action: Callable[[BaseException | None], None],
        on_error: Callable[[BaseException], None],
        is_stopping: Callable[[bool], bool],
        on_leaving: Callable[[], None],
    ) -> None:
        """Registers the hook.

        `on_error` gets the uncaught error before the script's exit handlers run, since they may close what a callback
        needs.

        The last two arguments are for children of multiprocessing. `is_stopping` takes whether the child's function has
        raised, and returns whether the child may end while other threads still run. If a forked child has such threads
        and may not, `on_leaving` is called instead of `action`.
        """
        self._action, self._on_error, self._is_stopping, self._pid = action, on_error, is_stopping, os.getpid()
        self._on_leaving = on_leaving
        with contextlib.suppress(RuntimeError):  # the exit has begun
            # Each of these joins its workers in such a hook, which may never end. The latest hook runs first.
            for executor in ("thread", "process"):
                importlib.import_module(f"concurrent.futures.{executor}")
            vars(threading)["_register_atexit"](self._before_exit_handlers)
        self._childs_error: BaseException | None = None
        atexit.register(_AfterOtherHandlers(lambda: action(getattr(sys, "last_value", self._childs_error))))
        self._finalizer: object = None

    def _before_exit_handlers(self) -> None:
        if (error := _error_at_the_top()) and self._pid == os.getpid():
            self._on_error(error)

    def cover_child(self) -> None:
        """Hooks the exit if this process is a child of multiprocessing.

        Callers repeat this, because a spawned child does not know that it is one while it imports the script.
        """
        if multiprocessing.parent_process() and not self._finalizer:
            self._finalizer = multiprocessing.util.Finalize(None, self._at_child_exit, exitpriority=-1000)

    def _at_child_exit(self) -> None:
        """Runs at the exit of a child of multiprocessing, which swallows its error and may run no atexit handlers."""
        error = _rank_function_errors.get(os.getpid()) or sys.exc_info()[1]
        if isinstance(error, SystemExit):  # torch's spawn turns an error into one
            is_wrapped = traceback.extract_tb(error.__traceback__)[-1].filename.endswith("multiprocessing/spawn.py")
            error = error.__context__ if is_wrapped else None
        if error:
            _rank_function_errors[os.getpid()] = error
            self._on_error(error)
        others = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
        is_stopping = self._is_stopping(error is not None)
        if has_own_exit_handlers():
            self._childs_error = error
        elif not others or is_stopping:
            self._action(error)
        else:
            self._on_leaving()


class _AfterOtherHandlers:
    """An atexit handler that runs its action when atexit releases it, which is after all handlers have run.

    The action has to come last, since another handler may still use the process group.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._pid, self._exiting = action, os.getpid(), False

    def __call__(self) -> None:
        self._exiting = self._pid == os.getpid()

    def __del__(self) -> None:
        if self._exiting:
            self._action()


def _error_at_the_top() -> BaseException | None:
    error = getattr(sys, "last_value", None)  # which pytest and notebooks set too, for errors that they have caught
    has_reached_the_top = error and error.__traceback__ and not error.__traceback__.tb_frame.f_back
    # Where Python has no memory left to extend a traceback, it raises a new MemoryError, which may have none.
    has_lost_its_traceback = isinstance(error, MemoryError) and isinstance(error.__context__, MemoryError)
    return error if (has_reached_the_top or has_lost_its_traceback) and not hasattr(sys, "ps1") else None


def uncaught_error() -> BaseException | None:
    """Returns the error that has ended the script, or the function of a child of multiprocessing, or None."""
    return _rank_function_errors.get(os.getpid()) or _error_at_the_top()


def _is_exit_flag_set() -> bool:
    return bool(vars(threading)["_SHUTTING_DOWN"] or multiprocessing.util.is_exiting())


def has_script_ended() -> bool:
    """Returns whether the main thread has begun to join threads and children, and to run the exit handlers."""
    return _is_exit_flag_set() and not _was_forked_during_an_exit


def _note_fork() -> None:
    global _was_forked_during_an_exit
    _was_forked_during_an_exit = _is_exit_flag_set()


def child_pids(with_daemons: bool = True) -> list[int]:
    """Returns the pids of multiprocessing's children. Unlike `active_children` it reaps none."""
    modules = (sys.modules.get(f"{name}.process") for name in ("multiprocessing", "multiprocess"))
    children = [child for module in modules for child in list(getattr(module, "_children", ()))]
    return sorted(child.pid for child in children if child.pid and (with_daemons or not child.daemon))


def noting_its_error(function: Callable[..., Any], *args: Any) -> Any:
    """Runs a child's function, and records its error for the exit hook.

    From Python 3.13, multiprocessing has dropped the error before its exit hooks run.
    """
    try:
        return function(*args)
    except Exception as error:
        _rank_function_errors[os.getpid()] = error
        raise


def before_abrupt_exit(action: Callable[[int], None] | None) -> None:
    """Makes `os._exit` call `action` with the exit code first. None restores the original.

    Seen from outside, such an exit may look like a kill.
    """
    global _before_abrupt_exit
    _before_abrupt_exit = action
    if os._exit in (_abrupt_exit, _exit):
        os._exit = _exit if action else _abrupt_exit


@functools.wraps(os._exit, assigned=["__doc__"])
def _exit(status: int) -> NoReturn:
    code = operator.index(status)
    try:
        if _before_abrupt_exit:
            _before_abrupt_exit(code & 0xFF)
    finally:
        _abrupt_exit(code)


def print_without_traceback(kind: type[BaseException]) -> None:
    """Makes an uncaught error of class `kind` print as one line, with no traceback."""

    def hook(before: Any, cls: type[BaseException], error: BaseException, frames: Any) -> None:
        print(f"{kind.__name__}: {error}", file=sys.stderr) if issubclass(cls, kind) else before(cls, error, frames)

    if getattr(getattr(sys.excepthook, "func", None), "__code__", None) is not hook.__code__:
        sys.excepthook = partial(hook, sys.excepthook)


def is_interactive() -> bool:
    """Returns whether this process is a prompt or a notebook's kernel. A rank forked from either is not."""
    return multiprocessing.parent_process() is None and (hasattr(sys, "ps1") or "ipykernel" in sys.modules)


def is_importing_for_a_parent() -> bool:
    """Returns whether this process was spawned by multiprocessing and is still importing the script."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def has_own_exit_handlers() -> bool:
    """Returns whether this process will run atexit handlers. A child that multiprocessing has forked does not."""
    is_spawned = "--multiprocessing-fork" in sys.orig_argv and os.getpid() == _FIRST_PID
    return is_spawned or multiprocessing.parent_process() is None


os.register_at_fork(after_in_child=_note_fork)
