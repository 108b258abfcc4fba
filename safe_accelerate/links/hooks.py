"""Where the link probe and its workarounds enter a job. Their code is imported only if NCCL is used."""

import os
import socket
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from .. import settings
from ..compat import c10d, ddp, huggingface, patch_targets
from ..hooks import lifecycle
from ..log import contained, say
from ..patching.call import Call
from ..patching.installer import active_guards
from ..report.schema import Report
from ..runtime import state
from ..runtime.job import Job
from ..shutdown import policy
from ..store import keys, once
from ..system import background, signals
from ..system.interpreter import outwards
from . import cache, machine
from .cache import Link
from .workarounds import GLOO


def _may_act() -> bool:
    return "transport" in active_guards and settings.current.transport != "native" and policy.may_act()


def choose_transport(call: Call, job: Job | None, until_started: ExitStack) -> None:
    link = state.current[Link]
    link.is_repaired = link.is_on_gloo = False
    if not (_may_act() and c10d.will_use_nccl(call.argument("backend"))):
        return
    from .startup import agree_on_workaround

    env, timeout = {}, call.argument("timeout")
    if job and job.rendezvous.address and _has_store(call, job, until_started):
        env = agree_on_workaround(job, _named_device(call), c10d.timeout_in_seconds(timeout, "nccl"))
    link.is_repaired, link.is_on_gloo = bool(env), env == GLOO or settings.current.transport == "gloo"
    for name, value in {"backend": "gloo", "pg_options": None, "device_id": None}.items() if link.is_on_gloo else ():
        call.replace_argument(name, value)


def _has_store(call: Call, job: Job, until_started: ExitStack) -> bool:
    """Makes the store early where rank 0 hosts it. torch then shares this server, if it still runs."""
    if job.rank == 0 and job.rendezvous.hosted_by_rank_0 and job.rendezvous.address:
        query = dict(parse_qsl(urlparse(call.argument("init_method") or "").query))
        libuv = query.get("use_libuv", os.environ.get("USE_LIBUV", "1")) == "1"
        options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": libuv}
        try:
            servers = [dist.TCPStore("localhost", job.rendezvous.address.port, is_master=True, **options)]
        except RuntimeError as error:
            signals.reraise_from_handler(error)
            return False  # the real call is about to say why
        until_started.callback(servers.clear)
    return True


def _named_device(call: Call) -> str:
    """The device that the script has chosen. Empty where it is left to follow from the local rank."""
    if (device := call.argument("device_id")) is not None:
        return f"cuda:{device}" if isinstance(device, int) else str(device)
    if named := os.environ.get("ACCELERATE_TORCH_DEVICE"):
        return named
    # accelerate is about to choose anew, and device 0 may only mean that nothing has been chosen yet.
    by_script = not any(map(huggingface.is_in_partial_state, outwards(call.caller())))
    index = torch.cuda.current_device() if by_script and torch.cuda.is_initialized() else 0
    return f"cuda:{index}" if index else ""


def tell_accelerate_the_backend(partial_state: Any, _job: Job | None) -> None:
    """Tells accelerate of a move to gloo, since it picks its collectives by the backend that it asked for."""
    if state.current[Link].is_on_gloo and "nccl" in str(partial_state.backend):
        partial_state.backend = "gloo"


def send_weights(call: Call) -> Any:
    """Keeps DDP's initial weights off a link that cannot be trusted."""
    wanted = state.current[Link].is_repaired or settings.current.transport in ("gloo-weights", "gloo")
    if not (wanted and _may_act() and ddp.being_constructed(call.caller()) and (job := lifecycle.current_job())):
        return call()
    from .weights import is_plain, send

    module, group, source, with_buffers = map(call.argument, patch_targets.SEND_WEIGHTS_ARGUMENTS)
    ignored = call.argument(patch_targets.WEIGHTS_TO_SKIP)
    named = [*module.named_parameters(), *(module.named_buffers() if with_buffers else ())]
    tensors = {name: t.detach() for name, t in named if name not in ignored and is_plain(t.detach())}
    if send(job, group, source, list(tensors.values())):
        call.replace_argument(patch_targets.WEIGHTS_TO_SKIP, {*ignored, *tensors})
    return call()


def name_faults_if_stuck(_call: Call, job: Job | None, until_started: ExitStack) -> None:
    """Names known faults in a stuck start-up, which gets no report unless TIMEOUT is set."""
    started = threading.Event()

    def watch(job: Job) -> None:
        while not started.wait(settings.NOTICE_AFTER + 2):
            with contained("the start-up notice"), job.tolerating_loss():
                if (store := job.store) and store.count(keys.JOINED_COUNT) >= job.world_size:  # so no rank is just late
                    if once.claim(f"faults {socket.gethostname()}", store) and (faults := machine.faults_here()):
                        say(f"the start-up has not finished. {machine.format_faults(faults)}")
                    return

    if job:
        until_started.callback(started.set)
        background.Task(partial(watch, job), is_loop=True)


def add_known_faults(report: Report) -> None:
    for key in state.current[Link].cache_keys if report.kind == "transport_fault" else ():
        cache.drop(key)  # the link has failed, whatever the probe once said
    if report.kind in ("stuck_call", "transport_fault"):
        machine.with_known_faults(report)
