"""Gives each attempt of a job its own part of torchrun's store.

That store outlives a restart, and torch's keys do not name the attempt. So a rank may read the address, or NCCL's id,
that a peer wrote in the attempt before, and connect to a process that is gone.
"""

import contextlib
import os
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from ..log import say
from ..patching.call import Call
from ..runtime import state
from ..runtime.job import Job
from ..shutdown import policy
from ..store import keys, once
from ..store.client import StoreLost
from ..store.rendezvous import Rendezvous
from ..watchdog.peers import PeerWait


@dataclass
class _Store:
    """Caches whether an earlier attempt has used the store. It is read before this attempt can change the answer."""

    is_used: bool | None = None


def is_store_used(call: Call, place: Rendezvous | None) -> bool:
    """Returns whether an earlier attempt has used torchrun's store. All ranks get the same answer.

    It is False unless every rank of that attempt had imported us, since all ranks have to change their keys together.
    The first call may block on the store.
    """
    is_torchruns = place and place.address and not place.hosted_by_rank_0 and call.argument("store") is None
    if not (place and is_torchruns and place.world_size > 1 and policy.may_stop_hangs()):
        return False
    if (own := state.current[_Store]).is_used is None:
        own.is_used = False
        with contextlib.suppress(StoreLost), contextlib.closing(place.connect(timeout=30.0)) as client:
            own.is_used = not state.current.last_membership and bool(client.get(keys.ALL_HAVE_JOINED))
    return own.is_used


def use_fresh_keys(call: Call, job: Job, seconds: float) -> None:
    """Changes the arguments of `init_process_group` so that torch's keys are prefixed with this attempt's id.

    It blocks for up to `seconds` until the ranks have agreed on that id. torchrun's restart count cannot be the prefix,
    because it may differ between nodes.
    """
    PeerWait(seconds).until(lambda: job.store is not None)
    if store := job.store:
        url, timeout = call.argument("init_method") or "env://", timedelta(seconds=seconds)
        torchruns = next(dist.rendezvous(url, job.rank, job.world_size, timeout=timeout))[0]
        arguments = {"init_method": None, "rank": job.rank, "world_size": job.world_size}
        for name, value in (arguments | {"store": dist.PrefixStore(f"attempt {store.attempt}", torchruns)}).items():
            call.replace_argument(name, value)
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if job.rank == 0 and is_restart and once.claim("restart"):
            say("torchrun's store still holds the last attempt's addresses, so this attempt uses keys of its own")
