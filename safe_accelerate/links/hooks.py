"""Holds the event handlers and the guard through which the link probe and its workarounds enter a job.

`startup.py` and `weights.py` are imported only when they are needed.
"""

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
    """Probes the link before NCCL starts, and applies the workaround that all ranks agree on.

    Handles the `INIT` event, on the thread that calls `init_process_group`. It may set NCCL's environment variables, or
    change the call's backend to gloo. It blocks during the probe, and raises SafeAccelerateError on all ranks if the
    link is broken and cannot be repaired.
    """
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
    """Starts the store's server early if this rank is to host it, and returns False if that fails.

    The server is kept until `init_process_group` returns, and torch's own store shares it.
    """
    if job.rank == 0 and job.rendezvous.hosted_by_rank_0 and job.rendezvous.address:
        query = dict(parse_qsl(urlparse(call.argument("init_method") or "").query))
        libuv = query.get("use_libuv", os.environ.get("USE_LIBUV", "1")) == "1"
        options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": libuv}
        try:
            servers = [dist.TCPStore("localhost", job.rendezvous.address.port, is_master=True, **options)]
        except RuntimeError as error:
            signals.reraise_from_handler(error)
            return False  # `init_process_group` is about to raise the same error.
        until_started.callback(servers.clear)
    return True


def _named_device(call: Call) -> str:
    """Returns the device that the script has chosen, or "" if the device follows from the local rank."""
    if (device := call.argument("device_id")) is not None:
        return f"cuda:{device}" if isinstance(device, int) else str(device)
    if named := os.environ.get("ACCELERATE_TORCH_DEVICE"):
        return named
    # Ignore the current device if accelerate is about to choose one. Device 0 may only mean that none was chosen.
    by_script = not any(map(huggingface.is_in_partial_state, outwards(call.caller())))
    index = torch.cuda.current_device() if by_script and torch.cuda.is_initialized() else 0
    return f"cuda:{index}" if index else ""


def tell_accelerate_the_backend(partial_state: Any, _job: Job | None) -> None:
    """Tells accelerate if the job has moved to gloo. Handles the `LAUNCH` event, on the script's thread.

    accelerate picks its collectives by the backend that it asked for, and not by the backend in use.
    """
    if state.current[Link].is_on_gloo and "nccl" in str(partial_state.backend):
        partial_state.backend = "gloo"


def send_weights(call: Call) -> Any:
    """Guards DDP's `_sync_module_states`, to send the initial weights over gloo if the link cannot be trusted.

    This applies after a workaround, or if TRANSPORT asks for it. It runs on the thread that constructs DDP, and blocks
    during the transfer. The original call always follows, and skips the tensors that were sent. If the weights arrive
    damaged twice, it raises SafeAccelerateError instead.
    """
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
    """Starts a thread that prints this machine's known faults if start-up hangs after all ranks have joined.

    Such a hang gets no report unless TIMEOUT is set. Handles the `INIT` event, and does not block.
    """
    started = threading.Event()

    def watch(job: Job) -> None:
        while not started.wait(settings.NOTICE_AFTER + 2):
            with contained("the start-up notice"), job.tolerating_loss():
                if (store := job.store) and store.count(keys.JOINED_COUNT) >= job.world_size:  # No rank is merely late.
                    if once.claim(f"faults {socket.gethostname()}", store) and (faults := machine.faults_here()):
                        say(f"the start-up has not finished. {machine.format_faults(faults)}")
                    return

    if job:
        until_started.callback(started.set)
        background.Task(partial(watch, job), is_loop=True)


def add_known_faults(report: Report) -> None:
    """Adds this machine's known faults to the report of a stuck call or a transport fault.

    Handles the `STOPPING` event, on a background thread of the reporting rank. It may wait 1.5 s for the driver. A
    transport fault also deletes the cached probe results, so that the next job probes again.
    """
    for key in state.current[Link].cache_keys if report.kind == "transport_fault" else ():
        cache.drop(key)  # the link has failed, whatever the probe once said
    if report.kind in ("stuck_call", "transport_fault"):
        machine.with_known_faults(report)
