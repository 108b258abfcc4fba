"""Stops a job whose ranks share a model but have resumed from different steps."""

from typing import Any

from ..compat import ddp, huggingface
from ..errors import SafeAccelerateError
from ..report.schema import Report, Row, minority
from ..report.text import name_ranks
from ..runtime import stacks, state
from ..runtime.between_features import RescueStatus
from ..runtime.job import Job
from ..shutdown import policy, rescues
from ..watchdog import compare
from ..watchdog.compare import About, Comparison

_SECONDS = 2.0  # A rank that arrives after this wait still stops the job if its step differs.
_NOT_LOADED = "loaded no checkpoint"
_ADVICE = (
    "The ranks would train on as different models, and only one of them would be saved.\n"
    "Choose the checkpoint on one rank and broadcast its name, and see that every node has that checkpoint."
)


def compare_before_step(job: Job, optimizer: Any, accelerator: Any, loaded: tuple[str, int | None] | None) -> None:
    """Compares the ranks' step counts, and raises SafeAccelerateError if they differ.

    It is called before the first optimizer step after a load. It is also called before the process's very first step,
    since a rank that found no checkpoint begins at step 0. `loaded` holds the name of this rank's checkpoint and the
    step in its record. Only a rank that has loaded a checkpoint waits for the others, for at most two seconds.
    """
    models = [huggingface.unwrapped(each) for each in huggingface.prepared(accelerator, "models")]
    wrappers = [ddp.wrapper_of(each, state.current.ddp_models) for each in models]
    is_replica = any(each is not None and each.process_group.size() == job.world_size for each in wrappers)
    is_shard = any(huggingface.is_sharded(next(each[0].parameters(), None)) for each in models)
    # A sharded optimizer may hold no state at all on some rank.
    counted = (
        (huggingface.steps_counted_by(optimizer) or 0)
        if is_replica and not huggingface.is_sharded(optimizer.optimizer)
        else 0
    )
    value = [counted, loaded[1] if loaded and (is_replica or is_shard) else None]
    about = stacks.about_this_rank(stacks.call_site(), loaded=loaded and loaded[0])
    comparison = Comparison(f"resume {state.current.steps}", range(job.world_size), value, about, _explain)
    if loaded and (is_replica or is_shard):
        try:
            compare.raise_if_different(job, comparison, "the comparison of resumed steps", _SECONDS, optional=True)
        except SafeAccelerateError as error:
            # Such a rank did not wait for the result.
            if any(row["state"] == _NOT_LOADED for row in error.report.ranks):
                policy.stop_ranks_that_moved_on(job, error.report)
            raise
    else:
        compare.answer_in_background(job, comparison)


def _explain(values: dict[int, Any], about: About) -> Report | None:
    steps = {rank: counted for rank, (counted, _) in values.items()}
    if not any(steps.values()):  # The optimizer counts no steps, as with SGD.
        steps = {rank: recorded for rank, (_, recorded) in values.items()}
    if None in steps.values() or len(set(steps.values())) == 1 or not any(it["loaded"] for it in about.values()):
        return None
    by_step = {step: [rank for rank in steps if steps[rank] == step] for step in sorted(set(steps.values()))}
    where = ", ".join(f"{name_ranks(ranks)} from step {step:,}" for step, ranks in list(by_step.items())[:4])
    states = {rank: f"loaded {it['loaded']}" if it["loaded"] else _NOT_LOADED for rank, it in about.items()}
    rows = [Row.of(rank, states[rank], each) for rank, each in about.items()]
    report = Report.of("checkpoint_fault", f"the ranks resumed differently: {where}", _ADVICE, rows, minority(steps))
    if state.current[RescueStatus].is_on:
        report["rescue"] = rescues.nothing_saved("the ranks hold different models")
    return report
