"""Gathers the evidence on which another rank may save in place of the main one.

DDP keeps the trained weights equal, but an EMA or a best score may be kept by the main rank alone. So at a few steps
and at each checkpoint, the main rank posts a digest of that other state, and each rank compares it with its own.
"""

import contextlib
import json
import re
from collections import defaultdict
from typing import Any

import torch

from ..report.text import digest
from ..runtime import state
from ..store import keys
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..tensors import weights
from ..tensors.readback import Readback
from ..watchdog import watchdog_thread
from . import script_state, swaps

_EVERY, _OCCASIONS_KEPT = 100, 8
_MOST_TENSORS, _VALUES = 32, 16
_FIRST_NAME = re.compile(r"(?:len\()?([^.\[)]*(?:\.\w+)?)")
_MEANT_TO_DIFFER = re.compile(r"rank|process_index|is_(local_)?(main|master)|device|pid\b", re.IGNORECASE)
_UNTRAINED = "the weights that are not trained"

Digests = dict[str, str]  # by the name of a variable or a registered object


class Evidence:
    """This rank's digests by occasion, and how the latest that the main rank has posted too compares."""

    def __init__(self) -> None:
        self.digests: dict[str, Digests] = {}
        self.compared: str | None = None  # the occasion
        self.differing: list[str] = []
        self.has_more_than_counters = False


def is_due(steps: int) -> bool:
    return steps % _EVERY == 0 or (steps < _EVERY and steps.bit_count() == 1)


def note(occasion: str, accelerator: Any, optimizers: list[Any]) -> None:
    """Takes this rank's digests, on the training thread. The watchdog thread posts them once the GPU has answered."""
    if not (job := state.current.job) or not accelerator or state.current.is_capturing:
        return
    own, found = state.current[Evidence], script_state.read_by_the_save(accelerator)
    plain = {path: value for path, value in found.values.items() if path not in found.tensors}
    own.has_more_than_counters = bool(found.tensors) or script_state.has_registered_state(accelerator)
    untrained = {f"{_UNTRAINED}[{name}]": each for name, each in swaps.untrained(accelerator, optimizers)[0].items()}
    chosen = [pair for each in (found.tensors, untrained) for pair in _spread(list(each.items()))]
    views = {path: weights.first_values(weights.local_values(each), _VALUES) for path, each in chosen}
    samples = {path: view.double() for path, view in views.items() if view is not None}
    sums = Readback([each.sum()[None] for each in samples.values()])

    def post(store: JobStore) -> bool:
        if (arrived := sums.read()) is None:
            return False
        by_name = defaultdict[str, list[str]](list)
        for path, value in sorted([*plain.items(), *zip(samples, arrived, strict=True)], key=lambda pair: pair[0]):
            if not _MEANT_TO_DIFFER.search(path) and (name := _FIRST_NAME.match(path)):
                by_name[name[1]].append(f"{path} {value!r}")
        latest = {occasion: {name: digest(values) for name, values in by_name.items()}}
        own.digests = dict([*own.digests.items(), *latest.items()][-_OCCASIONS_KEPT:])
        if job.rank == 0:
            store.set(keys.MAIN_RANKS_STATE, json.dumps(own.digests))
        return True

    job.pending.append(post)
    watchdog_thread.current().submit(job.run_pending)


def _spread(tensors: list[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    return [(path, each) for path, each in tensors[:: -(len(tensors) // _MOST_TENSORS + 1)] if not each.is_complex()]


def compare(store: JobStore | None) -> None:
    """Compares this rank's new digests with the main rank's. It runs on each tick, since the store may not last."""
    own = state.current[Evidence]
    if store and (digests := own.digests) and own.compared != next(reversed(digests)):
        with contextlib.suppress(StoreLost):
            mains: dict[str, Digests] = json.loads(store.get(keys.MAIN_RANKS_STATE) or "{}")
            if occasion := next((each for each in reversed(digests) if each in mains), None):
                ours, theirs = digests[occasion], mains[occasion]
                own.differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
                own.compared = occasion


def why_not() -> str | None:
    """Returns why this rank may not stand in, in words that follow its name, or None."""
    own = state.current[Evidence]
    if own.differing:
        name = own.differing[0] if own.differing[0] == _UNTRAINED else f"`{own.differing[0]}`"
        return f"had other values than the main rank in {name} {own.compared}, so it cannot save in its place"
    if own.compared is None and own.has_more_than_counters:
        return "has registered state that it could not compare with the main rank's"
    return None
