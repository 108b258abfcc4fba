"""Import this, and a hung accelerate job is repaired or ends with the rank, the line and the fix."""

from .api import configure, install, on_failure, on_rescue, patience, status, uninstall
from .errors import SafeAccelerateError
from .report.schema import Report
from .system.program import is_our_command as _is_our_command

__version__ = "0.5.2"
__all__ = [
    "Report",
    "SafeAccelerateError",
    "configure",
    "install",
    "on_failure",
    "on_rescue",
    "patience",
    "status",
    "uninstall",
]

try:
    install()
except ValueError:
    if not _is_our_command():  # The command names a bad setting itself, in one line.
        raise
