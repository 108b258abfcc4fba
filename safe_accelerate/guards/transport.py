"""Tests the GPU links before NCCL starts, and keeps DDP's initial weights off a link that cannot be trusted."""

import contextlib
import inspect
import os
import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import background, settings, signals
from ..diagnosis.explain import NOTICE_AFTER
from ..diagnosis.report import Report
from ..messages import contained, say
from ..patching.active import in_force
from ..patching.call import Call
from ..watch import rank, stacks, verdicts
from ..watch.groups import default_timeout
from ..watch.job import Job


@dataclass
class _Link:
    """What became of the latest default group."""

    repaired: bool = False
    moved_to_gloo: bool = False


_link = _Link()


def _may_act() -> bool:
    return "transport" in in_force and settings.current.transport != "native" and not settings.current.observe


@contextlib.contextmanager
def checked(call: Call, job: Job | None) -> Iterator[None]:
    """Goes round the real `init_process_group`, whose arguments it may change."""
    _link.repaired = _link.moved_to_gloo = False
    with contextlib.ExitStack() as until_started:
        with contained("the link probe"):
            if job:
                until_started.callback(_name_causes_if_stuck(job).set)
            if _may_act() and uses_nccl(call):
                _choose_transport(call, job, until_started)
        yield


def uses_nccl(call: Call) -> bool:
    backend = str(call.argument("backend") or "undefined").lower()
    if backend == "undefined":
        return dist.is_nccl_available() and torch.cuda.device_count() > 0  # counted without starting CUDA
    return dist.is_nccl_available() and names_nccl(backend)


def names_nccl(backend: object) -> bool:
    return "nccl" in (part.rpartition(":")[2] for part in str(backend).lower().split(","))


def _choose_transport(call: Call, job: Job | None, until_started: contextlib.ExitStack) -> None:
    from ..transport import ladder, startup

    cure = {}
    if job and job.meeting.address and _has_store(call, job, until_started):
        timeout = call.argument("timeout")
        cure = startup.settle(job, _named_device(call), timeout.total_seconds() if timeout else default_timeout("nccl"))
    _link.repaired = bool(cure)
    if cure == ladder.GLOO or settings.current.transport == "gloo":
        _link.moved_to_gloo = True
        for name, value in {"backend": "gloo", "pg_options": None, "device_id": None}.items():
            call.replace_argument(name, value)


def _has_store(call: Call, job: Job, until_started: contextlib.ExitStack) -> bool:
    """Without torchrun there is none until rank 0 makes it. torch then shares this server, if it still runs."""
    if job.rank == 0 and job.meeting.hosted_by_rank_0 and job.meeting.address:
        query = dict(parse_qsl(urlparse(call.argument("init_method") or "").query))
        libuv = query.get("use_libuv", os.environ.get("USE_LIBUV", "1")) == "1"
        options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": libuv}
        try:
            servers = [dist.TCPStore("localhost", job.meeting.address.port, is_master=True, **options)]
        except RuntimeError as error:
            signals.let_through(error)
            return False  # the real call is about to say why
        until_started.callback(servers.clear)
    return True


def _named_device(call: Call) -> str:
    """Empty where the device is left to follow from the local rank."""
    if (device := call.argument("device_id")) is not None:
        return f"cuda:{device}" if isinstance(device, int) else str(device)
    if named := os.environ.get("ACCELERATE_TORCH_DEVICE"):
        return named
    # accelerate is about to choose anew, and device 0 may only mean that nothing has been chosen yet.
    callers = (frame.f_globals.get("__name__") for frame in stacks.frames(inspect.currentframe()))
    by_script = "accelerate.state" not in callers
    index = torch.cuda.current_device() if by_script and torch.cuda.is_initialized() else 0
    return f"cuda:{index}" if index else ""


def follow_backend(state: Any) -> None:
    """accelerate picks its collectives by the backend that it asked for."""
    if _link.moved_to_gloo and "nccl" in str(state.backend):
        state.backend = "gloo"


def sync_module_states(call: Call) -> Any:
    caller = call.caller()  # Join calls this too, at the end of training
    if caller.f_code.co_name != "__init__" or not isinstance(caller.f_locals.get("self"), DistributedDataParallel):
        return call()
    wanted = _link.repaired or settings.current.transport in ("gloo-weights", "gloo")
    if not (wanted and _may_act() and (job := rank.current_job())):
        return call()
    from ..transport import packing, weights

    module, group, ignored = map(call.argument, ("module", "process_group", "params_and_buffers_to_ignore"))
    named = [*module.named_parameters(), *(module.named_buffers() if call.argument("broadcast_buffers") else ())]
    tensors = {name: t.detach() for name, t in named if name not in ignored and packing.is_plain(t.detach())}
    if weights.send(job, group, call.argument("src"), list(tensors.values())):
        call.replace_argument("params_and_buffers_to_ignore", {*ignored, *tensors})
    return call()


def _name_causes_if_stuck(job: Job) -> threading.Event:
    """A stuck start-up gets only a notice unless TIMEOUT is set, so no report would name them. Set the event to end."""
    started = threading.Event()

    def watch() -> None:
        while not started.wait(NOTICE_AFTER + 2):
            with contained("the start-up notice"), job.tolerating_loss():
                if (board := job.board) and board.count("seats") >= job.world_size:  # so it is not just a late rank
                    from ..transport import environment

                    if board.is_first(f"causes {socket.gethostname()}") and (causes := environment.causes_here()):
                        say(f"the start-up has not finished. {environment.spell(causes)}")
                    return

    if "hangs" not in settings.current.disable:
        background.Task(watch, is_loop=True)
    return started


def _on_report(report: Report) -> None:
    if report.kind == "transport_fault" and (startup := sys.modules.get("safe_accelerate.transport.startup")):
        startup.forget()
    if report.kind in ("stuck_call", "transport_fault"):
        from ..transport import environment

        environment.with_causes(report)


verdicts.report_hooks.append(_on_report)
