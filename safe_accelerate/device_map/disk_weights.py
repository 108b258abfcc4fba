"""Weights that a device_map sends to disk, and that upstream would look for in the wrong place."""

import os
from collections.abc import Container, Mapping
from typing import Any

from accelerate.utils import OffloadedWeightsLoader
from torch import Tensor, nn

from ..compat import accelerate_hooks
from ..compat.torch_internals import PLAIN
from .offload import load_weight
from .placement import ensure_placement


def index_of(given: Any, folder: Any, device_map: Mapping[str, Any]) -> Any:
    """Returns the index of the weights that are already on disk, or None if upstream is about to write it."""
    if given is None and folder is not None and os.path.isfile(os.path.join(folder, "index.json")):
        index = OffloadedWeightsLoader(save_folder=folder).index
        # The folder keeps the entries of earlier runs, which may be another model's.
        return {name: entry for name, entry in index.items() if _place(device_map, name) == "disk"}
    return given


def has_nothing_to_store(model: nn.Module, device_map: Mapping[str, Any]) -> bool:
    """Returns whether the map names "disk" but no weight goes there.

    Upstream then writes no index and fails to read it.
    """
    return "disk" in device_map.values() and all(_place(device_map, name) != "disk" for name in model.state_dict())


def tied_across_disk(model: nn.Module, device_map: Mapping[str, Any]) -> list[list[str]]:
    """Returns the names in each group of tied weights that the map sends partly to disk."""
    groups = [names for _, names in _names_by_weight(model) if len(names) > 1]
    return [names for names in groups if len({_place(device_map, name) == "disk" for name in names}) > 1]


def tie_placeholders(model: nn.Module, groups: list[list[str]]) -> None:
    """Ties the groups again. A checkpoint holds one name from each group, and writing that weight to disk unties it."""
    for names in groups:
        if all(model.get_parameter(name).is_meta for name in names):
            _assign(model, names, model.get_parameter(names[0]))


def load_misplaced(
    model: nn.Module, device_map: Mapping[str, Any], index: Any, folder: Any, supplied: Container[str]
) -> list[str]:
    """Loads the weights that are on disk although the map wants them elsewhere, and returns their names.

    This can happen to one weight of a tied pair.
    """
    loaded = []
    for weight, names in _names_by_weight(model):
        stored = [name for name in names if name in index]
        lacking = [name for name in names if name not in supplied]
        wanted = [name for name in lacking if _place(device_map, name) not in ("disk", "meta", None)]
        if weight.is_meta and stored and wanted and type(weight) in PLAIN:
            values = load_weight(OffloadedWeightsLoader(save_folder=folder, index=index), stored[0], weight, "cpu")
            if values is not None:
                _assign(model, names, nn.Parameter(values, weight.requires_grad))
                loaded += wanted
    return loaded


def never_stored(model: nn.Module, device_map: Mapping[str, Any], index: Any) -> dict[str, Tensor]:
    """Returns the weights mapped to disk that the index lacks, which were loaded under a tied name or are new."""
    return {
        name: weight.detach()
        for name, weight in model.named_parameters(remove_duplicate=False)
        if not weight.is_meta and name not in index and _place(device_map, name) == "disk"
    }


def keep_in_memory(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Adds the weights to their offloading hooks' in-memory store, so that the hooks do not look for them on disk."""
    for name, weight in weights.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        for hook in filter(accelerate_hooks.offloads, accelerate_hooks.hooks_of(owner)):
            store = hook.weights_map.dataset
            if name not in store.state_dict:
                store.state_dict[name] = weight
                store.all_keys.append(name)
                text = f"{name} is mapped to disk but was never stored there; such weights now stay in memory"
                ensure_placement(owner).notice = "not on disk", text


def _assign(model: nn.Module, names: list[str], weight: nn.Parameter) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, weight)


def _names_by_weight(model: nn.Module) -> list[tuple[nn.Parameter, list[str]]]:
    found: dict[int, tuple[nn.Parameter, list[str]]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        found.setdefault(id(weight), (weight, []))[1].append(name)
    return list(found.values())


def _place(device_map: Mapping[str, Any], name: str) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name)
