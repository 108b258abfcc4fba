"""Finds the line that began an operation. On NCCL the host has usually gone on, and blocks somewhere else."""

from ..diagnosis.snapshot import Wait
from . import history, stacks
from .activity import activity
from .channel import Channel
from .dumps import Dumps
from .history import Entry
from .stacks import Line
from .waits import Survey, locate

_LONG_WAIT = 10.0  # on NCCL; so that a notice, or `status`, names the right line too


class Origins:
    def __init__(self, dumps: Dumps) -> None:
        self._dumps = dumps
        self._known: dict[tuple[str, int], list[Line]] = {}

    def apply(self, survey: Survey, wanted: dict[str, int] | None) -> None:
        """Looking them up is slow, so it waits until they are `wanted`: of these collectives, or else of the oldest."""
        chosen = dict(survey.records)
        for name, number in (wanted or {}).items():
            channel, entries = survey.entries.get(name, (None, {}))
            if channel and name in survey.waits and number != survey.waits[name].number and number in entries:
                chosen[name] = channel, entries[number]
        self._look_up([
            (channel, entry)
            for name, (channel, entry) in chosen.items()
            if wanted is not None or (channel.kind == "nccl" and survey.waits[name].seconds >= _LONG_WAIT)
        ])  # fmt: skip
        for name, (channel, entry) in chosen.items():
            _point_at(survey.waits[name], entry, self._known.get(_key(channel, entry)))
        self._known = {key: self._known[key] for each in chosen.values() if (key := _key(*each)) in self._known}

    def _look_up(self, records: list[tuple[Channel, Entry]]) -> None:
        missing = {_key(*each) for each in records if not history.is_from_autograd(each[1])} - self._known.keys()
        for name in {name for name, _ in missing} if not activity.capturing_graph else ():
            record_ids = {record_id for each, record_id in missing if each == name}
            found = self._dumps.origins(name, record_ids)
            self._known |= {(name, record_id): found.get(record_id, []) for record_id in record_ids}


def _key(channel: Channel, entry: Entry) -> tuple[str, int]:
    return str(channel.recorder), entry["record_id"]


def _point_at(wait: Wait, entry: Entry, stack: list[Line] | None) -> None:
    if history.is_from_autograd(entry):
        sites = [site for began, site in list(activity.backward_sites) if began <= entry["time_created_ns"]]
        stack, cause = list(sites[-1]) if sites else [], "backward"
    else:
        cause = ""
    wait.origin_unsure = stack is None
    wait.op = history.op_of(entry)
    if stack and stacks.place(stack):
        wait.cause = cause
        locate(wait, stack)
    else:
        wait.cause = cause or wait.cause
