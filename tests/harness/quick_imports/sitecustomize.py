"""Keeps the garbage collector from going through torch's objects, which takes a third of a short process's time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
