"""Reading a device_map, and helping to make one."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import signals
from . import findings, peers, upstream


def names_one_accelerator(device_map: Any) -> bool:
    is_whole = isinstance(device_map, Mapping) and len(set(device_map.values())) == 1
    return is_whole and any(map(findings.is_accelerator, _devices_in(device_map)))


def check_links(model: nn.Module, device_map: Any) -> None:
    """Dispatching a model that is already on a GPU copies its weights from there."""
    sources = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if any(map(findings.is_accelerator, sources)):
        peers.any_corrupt(sources, _devices_in(device_map))


def classes_to_keep_whole(model: nn.Module) -> list[str]:
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = {type(module).__name__ for module in model.modules() if module is not model and _is_block(module)}
    return sorted(declared | blocks)


def _is_block(module: nn.Module) -> bool:
    layers = list(module.children())
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return bool(layers) and not is_container and all(next(layer.children(), None) is None for layer in layers)


def _devices_in(device_map: Any) -> set[torch.device]:
    """A map that upstream will reject must get upstream's error, so it counts as empty here."""
    if isinstance(device_map, Mapping):
        with signals.suppress(RuntimeError, AssertionError, TypeError, ValueError):
            return {upstream.resolve(device) for device in set(device_map.values()) - {"cpu", "disk"}}
    return set()
