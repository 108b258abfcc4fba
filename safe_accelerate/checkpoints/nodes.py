"""Makes all nodes resume from the same checkpoint under `save_on_each_node`.

A kill may have left the newest checkpoint complete on only some nodes.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ..runtime import state
from ..runtime.job import Job
from ..store import keys
from ..store.client import StoreLost
from ..store.gather import Gather
from ..system import signals
from . import aside, listing, recovery, torn

_SECONDS = 10.0
_NEWEST = 3


def agree(job: Job, newest: Iterable[Path]) -> None:
    """Sets aside this disk's checkpoints that are newer than the newest checkpoint that is complete on every node.

    All ranks call this as the script starts, passing the newest checkpoint of each series that they know. A rank with a
    complete checkpoint blocks for up to 10 s for the others. Nothing is moved if a rank does not arrive, or if the
    nodes have no checkpoint in common.
    """
    series = [_complete_ones(each) for each in newest]
    found_torn = [each.name for each in state.current[recovery.FoundTorn]]
    posts = _exchange(job, [[[each.name for each in folders] for folders in series], found_torn], any(series))
    torn_anywhere = {name for _, names in posts for name in names}
    for folders in filter(None, series):
        kind = listing.series_of(folders[0].name)
        on_disks = [
            set(names) for lists, _ in posts for names in lists if names and listing.series_of(names[0]) == kind
        ]
        common = set.intersection(*on_disks) if on_disks else set()
        for folder in folders:
            is_ahead = common and listing.number_of(folder.name) > max(map(listing.number_of, common))
            if listing.number_of(folder.name) and (is_ahead or (folder.name in torn_anywhere and len(folders) == 1)):
                with signals.suppress(OSError):
                    recovery.set_aside(folder, "is not complete on every node")
                    aside.finish_move(folder)


def _complete_ones(newest: Path) -> list[Path]:
    return list(filter(torn.is_complete, [newest, *listing.older_than(newest)[:_NEWEST]]))


def _exchange(job: Job, own: object, waits: bool) -> list[tuple[list[list[str]], list[str]]]:
    """Posts `own` to the store. Returns all ranks' posts, or an empty list if any is missing or `waits` is false."""
    key = keys.CHECKPOINTS_ON_DISK.format(job.nth("checkpoints on disk"), "{}")
    with contextlib.suppress(StoreLost):
        if store := job.store_once_joined():
            (gather := Gather(store, key)).post(job.rank, own)
            if waits and len(posts := gather.collect(_SECONDS)) == job.world_size:
                return list(posts.values())
    return []
