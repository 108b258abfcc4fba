"""Import this, and a hung accelerate job is repaired or ends with the rank, the line and the fix."""

from .api import configure, install, on_failure, on_rescue, patience, status, uninstall
from .errors import SafeAccelerateError
from .report.schema import Report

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

install()
