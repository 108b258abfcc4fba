"""Access to accelerate's device hooks. accelerate is imported lazily, since a script may have imported only torch."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

HOOK, OLD_FORWARD = "_hf_hook", "_old_forward"  # the attributes that `add_hook_to_module` gives a module
ADDED = "_accelerate_added_attribute"  # marks the attributes that `remove_hook_from_module` deletes

_resolved: dict[object, torch.device] = {}


@functools.cache
def _hooks_module() -> Any:
    import accelerate.hooks

    return accelerate.hooks


def is_align_hook(hook: object) -> bool:
    """Returns whether `hook` is exactly an AlignDevicesHook. A subclass could behave in any way."""
    return type(hook) is _hooks_module().AlignDevicesHook


def offloads(hook: Any) -> bool:
    return isinstance(hook, _hooks_module().AlignDevicesHook) and bool(hook.offload)


def unchain(hook: Any) -> list[Any]:
    """Returns the individual hooks in a possibly nested SequentialHook, in order."""
    if type(hook) is _hooks_module().SequentialHook:
        return [link for part in hook.hooks for link in unchain(part)]
    return [] if hook is None else [hook]


def hooks_of(module: nn.Module) -> list[Any]:
    # getattr would be wrong here, because peft's and torch.compile's wrappers return the inner model's hook.
    return unchain(module.__dict__.get(HOOK))


def is_guarded_move(value: Any) -> bool:
    """Returns whether `value` is the `to` or `cuda` that `dispatch_model` puts on a model."""
    return hasattr(value, "__code__") and value.__globals__.get("__name__") == "accelerate.big_modeling"


def resolve(device: int | str | torch.device) -> torch.device:
    """Returns the device to which accelerate would send a tensor for this entry of a device_map."""
    found = _resolved.get(device)
    if found is None:
        found = _hooks_module().send_to_device(torch.empty(0, device="cpu"), device).device
        # A bare "cuda" means the current device, which can change.
        if isinstance(device, int) or found == torch.device(device):
            _resolved[device] = found
    return found


def skipped_keys(hook: Any) -> tuple[str, ...]:
    keys = hook.skip_keys
    return () if keys is None else (keys,) if isinstance(keys, str) else tuple(keys)


def first_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    first = args[0] if args else next(iter(kwargs.values()), None)
    if type(first) is torch.Tensor:
        return first.device
    return _hooks_module().find_device((args, kwargs))  # type: ignore[no-any-return]


def clear_device_cache() -> None:
    """Empties the cache as accelerate does after a load, so that the blocks of earlier weights do not pile up."""
    getattr(sys.modules["accelerate.utils.modeling"], "clear_device_cache", torch.cuda.empty_cache)()


def forget_dead_addresses(hooks: Iterable[Any]) -> None:
    """Drops stale entries from upstream's map of tied weights, which keeps an address after its memory is freed.

    A weight read from disk can land on the same address, and its module would then get the tied weight instead.
    """
    cleaned = set()
    for hook in hooks:
        if hook.tied_params_map is None:
            continue
        store = getattr(hook.weights_map, "dataset", hook.weights_map)
        in_memory = getattr(store, "state_dict", store)
        if not isinstance(in_memory, dict):
            continue
        prefix = getattr(hook.weights_map, "prefix", "")
        hook.tied_params_names = {name for name in hook.tied_params_names if prefix + name in in_memory}
        if hook.tied_params_map and id(hook.tied_params_map) not in cleaned:
            cleaned.add(id(hook.tied_params_map))
            alive = {weight.data_ptr() for weight in in_memory.values()}
            for address in hook.tied_params_map.keys() - alive:
                del hook.tied_params_map[address]
