"""Restores the layout that DDP's gradient buckets had before the save.

DDP rebuilds its buckets after its first backward pass, in the order in which the gradients became ready. On three or
more ranks the layout decides the order of summation, and so the rounding. One backward pass of zeros, in the saved
order, makes DDP rebuild them before the first real step. That pass is a collective, so all ranks must agree to run it.
"""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..compat import ddp, huggingface
from ..log import contained
from ..runtime import state
from ..runtime.job import Job
from ..store.all_gather import AllGather
from ..system import signals
from ..watchdog.peers import PeerWait
from .saving import SMALLEST_GROUP_WITH_AN_ORDER

_SECONDS_FOR_OTHER_RANKS = 10.0
_SECONDS_FOR_THE_STORE = 120.0


class _Pending(NamedTuple):
    order: list[int]
    gather: AllGather
    hook: Any


class _PendingLayouts(WeakKeyDictionary[Any, _Pending]):
    """Maps each DDP model to the layout to restore at its first forward pass with gradients enabled."""


def offer(job: Job, accelerator: Any, orders: list[list[int] | None]) -> None:
    """Hooks each DDP model's first forward pass to restore its bucket layout. It is called at a load.

    If this rank has no saved order for a model, it tells the other ranks instead, so that no rank restores the layout.
    """
    pending = state.current[_PendingLayouts]
    for number, model in enumerate(huggingface.prepared(accelerator, "models")):
        wrapper = ddp.wrapper_of(huggingface.unwrapped(model), state.current.ddp_models)
        if wrapper is None or wrapper.process_group.size() < SMALLEST_GROUP_WITH_AN_ORDER or wrapper in pending:
            continue
        if wrapper.process_group.size() != job.world_size or not ddp.will_lay_out_buckets_anew(wrapper):
            continue
        order = orders[number] if number < len(orders) else None
        has_order = order is not None and sorted(order) == list(range(len(ddp.reduced_parameters(wrapper))))
        with job.tolerating_loss():
            if store := job.store_once_joined():
                gather = AllGather(store, f"buckets {number} {job.nth(f'buckets {number}')}", range(job.world_size))
                if not (order and has_order):
                    _vote(gather, job, False)
                else:
                    hook = wrapper.register_forward_pre_hook(torch.compiler.disable(_before_forward))
                    pending[wrapper] = _Pending(order, gather, hook)


def _vote(gather: AllGather, job: Job, has_order: bool) -> None:
    if gathered := gather.put(job.rank, has_order):
        gather.post(all(gathered[0].values()))


def _before_forward(wrapper: Any, _inputs: Any) -> None:
    """Waits up to 10 seconds for the other ranks, and restores the layout if all arrive with a saved order.

    A copy of the model inherits this hook but has no pending layout, so the hook does nothing there.
    """
    pending = state.current[_PendingLayouts].pop(wrapper, None) if torch.is_grad_enabled() else None
    if not pending or not (job := state.current.job):
        return
    pending.hook.remove()
    is_agreed = False
    with contained("DDP's buckets"), signals.deferred():
        is_agreed = _have_all_come(job, pending.gather)
    if is_agreed and ddp.will_lay_out_buckets_anew(wrapper):
        ddp.reduce_zeros(wrapper, pending.order)


def _have_all_come(job: Job, gather: AllGather) -> bool:
    """Votes, and returns the result that all ranks get.

    A rank that missed a positive result would be one collective behind the others. So if the store stalls, it keeps
    asking over the watchdog's new connection.
    """
    for_peers, result = PeerWait(_SECONDS_FOR_OTHER_RANKS), list[Any]()

    def is_known() -> bool:
        with job.tolerating_loss():
            if store := job.store:
                now = replace(gather, store=store)
                if for_peers.gives_up():
                    now.cancel()
                result.extend(now.peek())
        return bool(result)

    with job.tolerating_loss():
        _vote(replace(gather, store=job.store or gather.store), job, True)
    return PeerWait(_SECONDS_FOR_THE_STORE).until(is_known) and result == [True]
