"""Reports the uncaught error that ends a rank's script. The traceback and the exit code are left unchanged."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import SafeAccelerateError
from ..log import contained
from ..report import causes
from ..report.causes import Cause
from ..report.schema import Report
from ..runtime import stacks, state, user_code
from ..runtime.records import Exit
from ..runtime.user_code import Line
from ..shutdown import explained, policy, reporting
from ..system import signals, sigterm
from ..watchdog import backend_errors, watchdog_thread
from . import ddp_errors, early, exits, monitor, out_of_memory
from .exits import Peers

_STEPS_TO_WIND_UP = 3  # An error that comes more steps than this after a signal is taken to be unrelated to the signal.


@dataclass
class _Reported:
    """Whether `on_error` has already handled this rank's error."""

    is_done: bool = False


def on_error(error: Exception) -> None:
    """Reports the script's uncaught error, or adopts another process's report, and runs this rank's alerts.

    Handles the ERROR event, on the exiting thread. It blocks, with signals deferred, until the alerts of all ranks have
    ended or timed out, because this rank's exit would make the launcher end the other ranks.
    """
    own, member = state.current[_Reported], state.current.membership
    if own.is_done or member is None or _is_interrupted(error) or _is_from_ranks(error):
        return None
    own.is_done = True
    monitor.note_reported()
    ending, job = _describe(error), state.current.job
    # The launcher ends this rank as soon as another has exited.
    peers = Peers(member, job.store if job and watchdog_thread.current().is_working else None)
    with signals.deferred(), sigterm.deferred(), contextlib.closing(peers):
        report = _report_behind(error)
        if not report and job and peers.store and ending.is_secondary:
            report = monitor.wait_for_a_cause(peers.store, job.nearby_ranks)
        if report:
            return policy.alert(report, peers.store)
        peers.publish(ending)
        if reported := peers.fail(lambda: peers.explain_exit(ending)):
            report = reported.report
        else:
            peers.publish(ending)  # The reporter's socket may not have been there the first time.
            report = peers.wait_for_report() or _without_store(peers, ending)
        if not report.get("interrupted"):
            reporting.tell_launcher(report, is_cause=member.rank in (report.suspects or [member.rank]))
        policy.alert(report, peers.store)
        return peers.wait_for_alerts(reported.request) if reported else peers.wait_until_alerts_are_done()


def _without_store(peers: Peers, ending: Exit) -> Report:
    """Returns a report of this rank's own error, or the report that another rank has saved in the meantime."""
    time.sleep(exits.COLLECT_SECONDS + 0.25)
    report = exits.explain(peers.member.world_size, {ending.row.rank: ending}, {})
    peers.fail(lambda: report, insists=True)
    return report


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and then its chain of `__cause__`."""
    for _ in range(10):  # The chain may be a cycle.
        if error:
            yield error
            error = error.__cause__


def _report_behind(error: Exception) -> Report | None:
    """Returns the report of a SafeAccelerateError, even if the script has wrapped that error in its own."""
    return next((each.report for each in _with_causes(error) if isinstance(each, SafeAccelerateError)), None)


def _is_interrupted(error: Exception) -> bool:
    is_handling = any(isinstance(each.__context__, KeyboardInterrupt) for each in _with_causes(error))
    return is_handling or stacks.signal_received(_STEPS_TO_WIND_UP) == "SIGINT"


def _is_from_ranks(error: Exception) -> bool:
    """Returns whether the error is a launcher's notice that its ranks have failed. The ranks report for themselves."""
    return any(type(each).__name__ in early.LAUNCHERS_ERRORS for each in _with_causes(error))


def _cause_of(error: Exception, text: str, stack: list[Line]) -> Cause:
    """Returns the cause that the error's text gives, with the details that this rank can add to a well-known one."""
    cause = causes.of_error(text, monitor.was_memory_short())
    with contained("the explanation of an error"), signals.suppress(MemoryError):
        of_ddp = (ddp_errors.explain(each, cause) for each in _with_causes(error))
        return next(filter(None, of_ddp), None) or out_of_memory.explain(error, text, stack, cause) or cause
    return cause


def _describe(error: Exception) -> Exit:
    text, stack = stacks.text_and_lines(error)
    was_terminated = stacks.signal_received(_STEPS_TO_WIND_UP) == "SIGTERM"
    cause = explained.cause_of(_with_causes(error)) or _cause_of(error, text, stack)
    if is_secondary := was_terminated or backend_errors.is_lost_contact(error):
        cause = (causes.PREEMPTED if was_terminated else causes.LOST_CONTACT)._replace(detail=text)
    row = stacks.own_row(cause.note or cause.state, user_code.place(stack), stacks.phase_of(stack))
    return Exit(row, cause, user_code.format_stack(stack), time.time(), True, is_secondary, was_terminated)
