"""Compares the ranks' datasets when a loader is prepared."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..diagnosis import datasets
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.ballots import Ballot
from ..watch.fingerprint import attributes_of, fingerprint
from . import comparing

_MOST_COMPARISONS = 8  # of one line; a loader that one rank prepares alone leaves a vote in the store each time


def prepare_data_loader(call: Call) -> Any:
    loader, job = call.argument("dataloader"), rank.current_job()
    if job and _will_be_sharded_by_index(call, loader):
        site = stacks.call_site(depth=8)
        topic = f"data {stacks.site_name(site)}"
        if (nth := job.nth(topic)) <= _MOST_COMPARISONS:
            value, about = fingerprint(loader), comparing.about_this_rank(site)
            ballot = Ballot(f"{topic} {nth}", range(job.world_size), value, about, datasets.judge, topic)
            comparing.warn_if_different(job, ballot)
    return call()


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def _will_be_sharded_by_index(call: Call, loader: object) -> bool:
    if not isinstance(loader, DataLoader) or call.argument("dispatch_batches") or call.argument("num_processes") == 1:
        return False
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return False
    holders = [loader.dataset, *_samplers(loader)]
    return not any({"num_replicas", "rank", "shard_id"} & attributes_of(holder).keys() for holder in holders)
