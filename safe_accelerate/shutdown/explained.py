"""Remembers the causes that features have found for upstream's errors.

If such an error ends the job, its cause goes into the job's report. If the script catches it, a warning may be given.
"""

import contextlib
import logging
from collections.abc import Hashable, Iterable

from ..report import causes
from ..report.causes import Cause
from ..report.schema import Report, Row
from ..runtime import stacks, state, user_code
from ..runtime.records import launch_from_environment
from ..store import once
from . import policy, reporting


def _key(error: BaseException) -> Hashable:
    return id(error), type(error).__name__, repr(error.args)  # holding the error would keep the script's tensors alive


def explain(error: Exception, cause: Cause, warn_if_caught: bool) -> None:
    """Records the cause of an error that is about to reach the script."""
    row = stacks.own_row(cause.state, stacks.here() or user_code.place(stacks.lines_of_error(error)))
    state.current.explained[_key(error)] = cause, row if warn_if_caught else None


def cause_of(errors: Iterable[BaseException]) -> Cause | None:
    """Returns the recorded cause of the first of `errors` that has one, and cancels that error's warning."""
    return next((found[0] for each in errors if (found := state.current.explained.pop(_key(each), None))), None)


def warn_of_caught() -> None:
    """Gives the warnings for explained errors that the script has caught. Runs at each backward pass and at exit."""
    while state.current.explained:
        _, (cause, row) = state.current.explained.popitem()
        if row:
            warn(cause.kind, causes.summary([row], cause), cause.advice, row)


def warn(kind: str, summary: str, advice: str, row: Row, suspects: list[int] | None = None) -> None:
    """Warns of a problem that any rank may find, once in the job for each distinct first line of `advice`.

    `suspects` defaults to this rank.
    """
    job = state.current.job
    report = Report.of(kind, summary, advice, [row], [row.rank] if suspects is None else suspects)
    with job.tolerating_loss() if job else contextlib.nullcontext():
        if once.claim(advice.partition("\n")[0], store := job.store if job else None):
            if store or not (member := state.current.membership) or member.world_size == 1:
                return policy.announce(report)
            reporting.announce_unless_saved(report, f"caught {launch_from_environment()}", logging.WARNING)
    return None
