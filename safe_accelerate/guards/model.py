"""Compares the ranks' models just before DDP's own check, which is the first thing that it sends."""

import re
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import settings, signals
from ..diagnosis import models
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.ballots import Ballot
from . import comparing

_WRAPPER_PREFIX = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")  # one rank may compile alone


def verify_param_shapes(call: Call) -> Any:
    # The constructor itself is not patched, since its warnings would then point at us and not at their cause.
    constructor = call.caller().f_locals
    ddp, job = constructor.get("self"), rank.current_job()
    if (
        not isinstance(ddp, DistributedDataParallel)
        or job is None
        or not (channels := job.groups.of(ddp.process_group))
    ):
        return call()
    with_buffers = constructor["init_sync_buffers" if "init_sync_buffers" in constructor else "broadcast_buffers"]
    tensors: list[tuple[str, str, torch.Tensor]]
    tensors = [("parameter", name, tensor) for name, tensor in ddp.module.named_parameters()]
    tensors += [("buffer", name, tensor) for name, tensor in ddp.module.named_buffers()] if with_buffers else []
    tensors = [entry for entry in tensors if entry[1] not in ddp.parameters_to_ignore]
    count = sum(tensor.numel() for kind, _, tensor in tensors if kind == "parameter")
    group = channels[0].group
    ballot = Ballot(
        f"model {group} {job.nth(f'model {group}')}",
        dist.get_process_group_ranks(ddp.process_group),
        [_describe(*entry) for entry in tensors],
        comparing.about_this_rank(stacks.call_site(1), parameters=count),
        models.judge,
    )
    with signals.deferred():  # as they would be until the last rank has come to DDP's own check
        if settings.current.observe:
            comparing.in_background(job, ballot)
        else:
            optional = channels[0].scripts_own
            comparing.raise_if_different(job, ballot, "model check", channels[0].timeout, optional, cause="prepare")
        try:
            return call()
        except RuntimeError as error:
            rank.explain_backend_error(error)
            raise


def _describe(kind: str, name: str, tensor: torch.Tensor) -> models.TensorInfo:
    dtype = str(tensor.dtype).removeprefix("torch.")
    trained = kind == "parameter" and tensor.requires_grad
    return models.TensorInfo(kind, _WRAPPER_PREFIX.sub("", name), str(list(tensor.shape)), dtype, trained)
