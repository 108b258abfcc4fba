"""Has the main thread run any Python lately?

Its stack cannot tell. A loop that spends 99% of its time in `.item()` looks just like one `.item()` that never returns.
So the interpreter is asked to call libc's sem_post the next time that it runs, which the script cannot notice.
"""

import ctypes
import functools

_SEMAPHORE_BYTES = 64

_is_asked = False


@functools.cache
def _semaphore() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    libc = ctypes.PyDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    memory = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))  # never freed: the call may come as late as the exit
    libc.sem_init(memory, 0, 0)
    return libc, memory


def main_thread_has_run() -> bool:
    """Since this was last called."""
    global _is_asked
    libc, memory = _semaphore()
    has_run = libc.sem_trywait(memory) == 0
    if has_run or not _is_asked:
        _is_asked = ctypes.pythonapi["Py_AddPendingCall"](libc.sem_post, memory) == 0
    return bool(has_run)
