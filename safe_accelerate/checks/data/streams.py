"""Finds a stream that is split between the ranks by `split_dataset_by_node`, and then again by `prepare`."""

from typing import Any

from ...compat import huggingface
from ...report.schema import Report, Row
from ...runtime import stacks
from ...runtime.job import Job
from ...watchdog import compare
from ...watchdog.compare import About, Comparison

_MOST_COMPARISONS = 8  # for each line of the script
_ADVICE = (
    "Each rank has its own part of the stream already. {}, so the rest is never seen.\n"
    "Drop split_dataset_by_node and leave the sharding to prepare(), or do not prepare this loader."
)


def check(job: Job, loader: Any, prepared: Any) -> None:
    """Compares the ranks' parts of a stream that `prepare` has just sharded. Only under STRICT does it block."""
    is_dispatched = huggingface.is_dispatcher(prepared)
    part = huggingface.part_of_stream(loader.dataset)
    if part and (is_dispatched or prepared.dataset is not loader.dataset):
        topic = f"stream {stacks.site_name(site := stacks.call_site(depth=8))}"
        if (nth := job.nth(topic)) <= _MOST_COMPARISONS:
            about, value = stacks.about_this_rank(site), [*part, is_dispatched]
            compare.warn_if_different(
                job, Comparison(f"{topic} {nth}", range(job.world_size), value, about, explain, topic)
            )


def explain(values: dict[int, list[Any]], about: About) -> Report:
    """Returns the report. It is called only if the ranks have different parts, so a common subset is not reported."""
    _, parts, is_dispatched = values[0]
    rows = [Row.of(rank, f"has part {number} of {count}", about[rank]) for rank, (number, count, _) in values.items()]
    covered = 1 / (parts if is_dispatched else len(values))
    summary = f"a prepared stream is sharded twice, so an epoch covers {covered:.0%} of it"
    how = "prepare() reads only the main rank's part" if is_dispatched else "prepare() takes a share of each part"
    return Report.of("data_mismatch", summary, _ADVICE.format(how), rows)
