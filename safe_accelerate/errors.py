"""The error that guards raise, and the exit codes of a stopped job."""

from typing import Any

from .diagnosis.report import Report

EXIT_SCRIPT_BUG = 70  # EX_SOFTWARE: running it again will fail again
EXIT_WORTH_A_RETRY = 75  # EX_TEMPFAIL


class SafeAccelerateError(RuntimeError):
    """A fault that a guard found. `report` holds what is saved as JSON."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"{report.kind}: {report.summary}")
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


def exit_code(report: Report) -> int:
    return EXIT_WORTH_A_RETRY if report.retryable else EXIT_SCRIPT_BUG
