"""The messages about a split model. Each kind of repair is logged once per model, and each fault becomes a report."""

import functools
import os
import socket
import sys
from collections.abc import Iterable

import torch

from ..log import say
from ..report.schema import Place, Report, Row
from ..runtime import user_code
from ..runtime.user_code import Line
from ..shutdown import policy
from ..system.interpreter import outwards
from .placement import Placement

_PLUMBING = ("safe_accelerate", "torch", "accelerate", "contextlib")


def name_devices(devices: Iterable[torch.device]) -> str:
    return " and ".join(sorted({str(device) for device in devices}))


def _is_news(state: Placement, topic: str) -> bool:
    known = topic in state.reported
    state.reported.add(topic)
    return not known


def repaired(state: Placement, topic: str, text: str) -> None:
    if _is_news(state, topic):
        say(text)


def operands_moved(state: Placement, operation: str, devices: Iterable[torch.device]) -> None:
    text = f"{operation} in {state.name} has operands on {name_devices(devices)}"
    repaired(state, "operands", f"{text}; such operands are now copied to one device")


def warn(state: Placement, topic: str, summary: str, advice: str, devices: Iterable[torch.device]) -> None:
    if _is_news(state, topic):
        policy.announce(_report(state, summary, advice, devices))


def refuse(state: Placement, summary: str, advice: str, devices: Iterable[torch.device]) -> None:
    """Reports the fault and raises SafeAccelerateError.

    Under OBSERVE it returns, and the caller goes on as upstream would.
    """
    policy.raise_in_call(_report(state, summary, advice, devices), _is_news(state, summary))


def lost_write(state: Placement, source: torch.device) -> None:
    summary = f"{state.name} got a copy of an input from {source}, and a write to one of the two missed the other."
    advice = "Give it the device of the module before it in the device_map, or clone the tensor before the write."
    warn(state, "lost input write", summary, advice, {source, *(state.devices or ())})


def lost_change(state: Placement) -> None:
    summary = f"{state.name} changes a list or dict among its arguments, and in compiled code its caller misses that."
    advice = "Pass it by a keyword that is in dispatch_model's skip_keys, or return the changed value."
    warn(state, "lost change", summary, advice, state.devices or ())


def meta_input(state: Placement) -> None:
    summary = f"{state.name} got an input on the meta device, which holds no values."
    devices = state.devices or frozenset()
    home = min(map(str, devices), default="the model's device")
    advice = f"Send inputs to {home}. If a model's first weight is offloaded, its .device is meta."
    refuse(state, summary, advice, {torch.device("meta"), *devices})


def keep_together(state: Placement, devices: Iterable[torch.device]) -> str:
    """Returns the advice to keep a module on one device."""
    device = min(devices, key=lambda device: (not is_accelerator(device), str(device)))
    entry = {state.path: str(device) if device.index is None else device.index}
    return (
        f"Keep {state.name} on one device: put {entry} in the device_map in place of the entries for its parts,"
        " and create the tensors that it uses on that device."
    )


def keep_resident(path: str, device: torch.device | None) -> str:
    """Returns the advice not to offload the weight at `path`, whose module runs on `device`.

    The wording also suits a model that was offloaded with no device_map.
    """
    owner = path.rpartition(".")[0]
    if device is None:
        return f"Do not offload it: dispatch the model with a device_map that gives {owner!r} a device."
    entry = {owner: str(device) if device.index is None else device.index}
    return f"Do not offload it: dispatch the model with a device_map that has {entry}."


@functools.cache
def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _report(state: Placement, summary: str, advice: str, devices: Iterable[torch.device]) -> Report:
    names = sorted({str(device) for device in devices})
    rank = os.environ.get("RANK", "")
    number = int(rank) if rank.isdecimal() else 0
    row = Row(number, f"in {state.name}", _place(), socket.gethostname(), ", ".join(names), os.getpid())
    return Report.of("placement_fault", summary, advice, [row], [row.rank], module=state.path, devices=names)


def _place() -> Place | None:
    for frame in outwards(sys._getframe(1)):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING:
            return user_code.as_place(Line(frame.f_code.co_filename, frame.f_lineno, ""))
    return None
