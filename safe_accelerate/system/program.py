"""Tells which program this process runs."""

import os
import sys

from . import signals


def name() -> str:
    """Returns the script's path. While `python -m` or `-c` starts, only `sys.orig_argv` shows what it runs."""
    if (program := next(iter(sys.argv), "")) in ("-m", "-c"):
        return sys.orig_argv[-len(sys.argv) :][0]
    with signals.suppress(OSError):  # The working directory may have been deleted.
        return os.path.abspath(program)
    return program


def is_our_command() -> bool:
    """Returns whether this process is starting as `safe-accelerate` or as `python -m safe_accelerate`."""
    return os.path.basename(name()).removeprefix("-m") in ("safe-accelerate", "safe_accelerate")
