"""The names of functions and local variables by which a stack shows what a thread is doing."""

import re
import sys
from collections.abc import Sequence
from datetime import timedelta
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from ..system.interpreter import locals_of, outwards
from . import c10d
from .recorder_entry import op_named

BACKWARD = ("_engine_run_backward", "backward")
SAVING = {"save", "save_state", "save_model", "save_pretrained", "save_file", "_save_checkpoint"}
# The functions that lead a script into a collective. The first match wins, so callers are listed before callees.
CAUSES = {
    "save": ("save_state", "save_model", "load_state", "get_state_dict", "save_pretrained", "state_dict",
             "_save_checkpoint"),
    "shards": ("get_model_state_dict", "get_optimizer_state_dict", "summon_full_params", "full_tensor"),
    "generate": ("generate",),
    "loader": ("synchronize_rng_state", "synchronize_rng_states"),
    "dispatch": ("_fetch_batches",),
    "prepare": ("_verify_param_shape_across_processes", "_sync_module_states", "prepare_model"),
    "backward": BACKWARD,
    "forward": ("_sync_buffers", "_pre_forward", "pre_forward"),
    "gather": ("gather_for_metrics", "pad_across_processes", "gather_object", "gather"),
    "barrier": ("wait_for_everyone",),
}  # fmt: skip
# What Trainer or a loader is doing. The first match wins here too.
PHASES = {
    "evaluate": ("evaluation_loop", "evaluate", "predict", "_evaluate"),
    "save": ("_save_checkpoint", "_save", "_load_from_checkpoint"),
    "data": ("get_batch_samples", "_next_data"),
    "step": ("training_step", "_inner_training_loop"),
}
# DDP's functions that make collectives in C++.
HIDDEN_OPS = {
    "_distributed_broadcast_coalesced": "broadcast",
    "_sync_params_and_buffers": "broadcast",
    "_verify_param_shape_across_processes": "all_gather",
    "_pre_forward": "broadcast",  # of the rebuilt bucket order
}
# Names in the standard library and in debuggers.
DEBUGGER_FILE = re.compile(r"(^|[/\\])(bdb\.py|pdb\.py|pydevd\.py)$")
DEBUGGER_PROMPTS = ("interaction", "do_wait_suspend", "_do_wait_suspend")
JOINING_THREADS, IDLE_POOL_WORKER = "_shutdown", "_worker"

_C10D_FILE = "distributed_c10d.py"
_HIDING_FILES = ("parallel/distributed.py", "distributed/utils.py")
_DISPATCHING_FILES = ("torch/_ops.py", "torch/_library/autograd.py")
_CREATION = "_new_process_group_helper"
_P2P = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv"}
_RELAYING_MODULES = ("safe_accelerate.", "torch.overrides", "torch._tensor", "torch.utils._device")
_LOADING_MODULES = ("accelerate.", "torch.nn.modules.module", "torch.nn.parameter")


class Operation(NamedTuple):
    """A call of torch.distributed, as its frame shows it."""

    op: str
    group: str | None  # the group's name; None if this rank is not a member
    device: str = "cuda"
    timeout: timedelta | None = None
    peer: int | None = None  # of a send or a recv
    backend: str | None = None  # `backend` and `ranks` are set only while a group is being made
    ranks: Sequence[int] = ()


def operation_in(frame: FrameType) -> Operation | None:
    """Returns the operation that a thread is in, given its innermost frame, or None."""
    if frame.f_code.co_filename.endswith(_DISPATCHING_FILES):
        for inner in takewhile(lambda each: each.f_code.co_filename.endswith(_DISPATCHING_FILES), outwards(frame)):
            if inner.f_code.co_name == "__call__":
                return _functional_collective(locals_of(inner))
    elif "torch/distributed/" in frame.f_code.co_filename:  # newer torch makes a backend a few calls further in
        frame = next((each for each in outwards(frame)[:4] if each.f_code.co_name == _CREATION), frame)
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if file.endswith(_C10D_FILE):
        op = "new_group" if function == _CREATION else _P2P.get(function) or op_named(function)
    else:
        op = HIDDEN_OPS.get(function) if file.endswith(_HIDING_FILES) else None
    return _read_arguments(op, locals_of(frame)) if op else None


def _functional_collective(variables: Any) -> Operation | None:
    """Returns the operation in a call by DTensor or compiled code, whose last argument is the group or its name."""
    space, _, name = str(variables.get("self")).partition(".")
    if not space.startswith("_c10d_functional") or not (op := op_named(name)) or not variables.get("args"):
        return None
    group = variables["args"][-1]
    return Operation(op, group if isinstance(group, str) else c10d.name_of(group))


def _read_arguments(op: str, variables: Any) -> Operation:
    timeout = variables.get("timeout")
    if op == "new_group":
        ranks = variables.get("global_ranks_in_group")
        return Operation(op, variables.get("group_name"), "cuda", timeout, None, variables.get("backend"), ranks)
    owner = getattr(variables.get("self"), "process_group", None)
    group, peer = variables.get("group") or variables.get("process_group") or owner, None
    if op in ("send", "recv"):
        peer, in_group = map(variables.get, ("dst", "group_dst") if op == "send" else ("src", "group_src"))
        if peer is None and in_group is not None and c10d.name_of(group):
            peer = dist.get_process_group_ranks(group or dist.group.WORLD)[in_group]
    device = getattr(getattr(variables.get("tensor"), "device", None), "type", "cuda")
    return Operation(op, c10d.name_of(group), device, timeout, peer)


def module_being_gathered(frame: FrameType | None) -> str:
    """Returns the name of the module that FSDP2 is gathering, given a frame of this thread inside that all-gather."""
    while frame and frame.f_code.co_name != "unshard":
        frame = frame.f_back
    parameters = frame.f_locals.get("self") if frame else None
    name = getattr(parameters, "_module_fqn", None)  # A root module has an empty name.
    return str(name or "".join(type(each).__name__.removeprefix("FSDP") for each in getattr(parameters, "modules", ())))


def is_send_or_recv(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("send", "recv") and frame.f_code.co_filename.endswith(_C10D_FILE)


def is_device_sync(file: str, function: str) -> bool:
    return function == "synchronize" and file.endswith("torch/cuda/__init__.py")


def is_optimizer_step(file: str, function: str) -> bool:
    return function == "wrapper" and file.endswith("optim/optimizer.py")


def called_by_loader() -> bool:
    """Returns whether the current operation comes from code that handles meta tensors on purpose.

    Such code loads, lists or copies a model.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_RELAYING_MODULES):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith(_LOADING_MODULES))
