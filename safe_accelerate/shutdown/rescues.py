"""Reads and writes a rescue's entries in the store and the report.

It does not import torch, since a dead rank's monitor takes part.
"""

import base64
import contextlib
import functools
import json
import logging
import zlib
from pathlib import Path
from typing import Any

from .. import settings
from ..log import say
from ..report.schema import Report
from ..runtime.records import RescueCandidate
from ..store import keys, once
from ..store.client import StoreLost
from ..store.gather import Gather
from ..store.job_store import JobStore
from ..system import processes, signals
from ..system.activity import Activity
from ..system.atomic import write_atomically
from ..system.clock import Deadline, wait_until

Outcome = dict[str, Any]  # a report's `rescue`
_CHOICE_SECONDS = 8.0


class SaveEnded(BaseException):
    """Aborts a rescue's save before it replaces a checkpoint. The script's `except Exception` does not catch it."""


def encode(slots: bytes) -> str:
    """Compresses RNG states into text for the store."""
    return base64.b64encode(zlib.compress(slots, 1)).decode()


def decode(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text)) if text else b""


def nothing_saved(why: str, headline: str = "Nothing was saved") -> Outcome:
    """Returns the outcome of a rescue that wrote no checkpoint."""
    return {"summary": f"{headline}: {why}.", "saved": False, "paths": [], "step": None, "exact": False, "caveats": []}


def make_offer(store: JobStore, rank: int, offer: RescueCandidate) -> None:
    """Posts what `rank` can contribute to a rescue. If the rank and its monitor both post, the first offer is kept."""
    Gather(store, keys.OFFER).post(rank, offer, keeps_the_first=True)


def wait_for_outcome(store: JobStore | None) -> Outcome | None:
    """Blocks until the rank that was chosen to save has posted its outcome, and returns that outcome.

    Returns None if no rank is chosen within 8 s, if the store is lost, or if the chosen rank dies or shows no activity
    for CALLBACK_SECONDS.
    """
    choice, silence, outcome = Deadline(_CHOICE_SECONDS), Deadline(settings.CALLBACK_SECONDS), None
    activity_of = functools.cache(Activity)

    def has_ended(store: JobStore) -> bool:
        nonlocal outcome
        outcome, rescuer, signs = store.get_many([keys.RESCUE_OUTCOME, keys.RESCUER, keys.RESCUE_SIGNS])
        if outcome or not rescuer:
            return bool(outcome) or choice.is_over()
        _, machine, pid = json.loads(rescuer)
        if not machine or machine != processes.pid_namespace():
            return silence.is_over(progress=signs)
        if processes.state_of(pid) == "gone":
            if not store.get(keys.RESCUE_OUTCOME) and once.claim("dead rescuer", store):
                store.add(keys.ALERTS_RUNNING, -1)  # The others would wait for it to count its rescue as ended.
            return True
        # The saving rank cannot update the store while a write holds its GIL, so its activity in /proc counts too.
        return silence.is_over(progress=(signs, activity_of(pid).signs()))

    with contextlib.suppress(StoreLost):
        if store:
            wait_until(lambda: has_ended(store), ranks=store.world_size)
            outcome = outcome or store.get(keys.RESCUE_OUTCOME)
    return json.loads(outcome) if outcome else None


def add_to(report: Report, outcome: Outcome, is_said: bool = False) -> None:
    """Adds the outcome to an announced report, and to the report's file if this host has it.

    With `is_said`, the outcome is printed too.
    """
    report["rescue"] = outcome
    with signals.suppress(OSError):
        if report.get("path") and Path(report["path"]).is_file():
            saved = {key: value for key, value in report.items() if key != "path"}
            write_atomically(Path(report["path"]), json.dumps(saved, indent=1))
    if is_said:
        say("\n".join([outcome["summary"], *outcome["caveats"]]), logging.ERROR, on_a_new_line=True)
