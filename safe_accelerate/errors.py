"""The error that guards raise, and the exit codes of a stopped job."""

import functools
from typing import Any

from .report.schema import Report

EXIT_SCRIPT_BUG = 70  # EX_SOFTWARE: running it again will fail again
EXIT_WORTH_A_RETRY = 75  # EX_TEMPFAIL


class SafeAccelerateError(RuntimeError):
    """A fault that a guard found. `report` holds what is saved as JSON."""

    def __init__(self, report: Report, backend_text: str = "") -> None:
        super().__init__(f"{report.kind}: {report.summary}" + (f" ({backend_text})" if backend_text else ""))
        self.report = report

    @property
    def ends_the_job(self) -> bool:
        """Whether this error, if uncaught, ends the process with one of our exit codes.

        A split model's placement error does not: it is an ordinary exception, and there may be no distributed job.
        """
        return self.report.kind != "placement_fault"

    def __reduce__(self) -> tuple[Any, ...]:
        return SafeAccelerateError, (self.report,)


@functools.cache
def also_a(kind: type) -> type[SafeAccelerateError]:
    """Returns a subclass of both SafeAccelerateError and `kind`, so that the script's `except kind` still matches."""
    if issubclass(SafeAccelerateError, kind):
        return SafeAccelerateError
    return type(SafeAccelerateError.__name__, (SafeAccelerateError, kind), {"__module__": __name__})


def exit_code(report: Report) -> int:
    return EXIT_WORTH_A_RETRY if report.retryable else EXIT_SCRIPT_BUG
