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
        """Whether it gets an exit code of ours. A split model's error is like any other, and may have no job."""
        return self.report.kind != "placement_fault"

    def __reduce__(self) -> tuple[Any, ...]:
        return SafeAccelerateError, (self.report,)


@functools.cache
def also_a(kind: type) -> type[SafeAccelerateError]:
    """Our error as a subclass of torch's too, so that an `except` clause written for that still catches it."""
    if issubclass(SafeAccelerateError, kind):
        return SafeAccelerateError
    return type(SafeAccelerateError.__name__, (SafeAccelerateError, kind), {"__module__": __name__})


def exit_code(report: Report) -> int:
    return EXIT_WORTH_A_RETRY if report.retryable else EXIT_SCRIPT_BUG
