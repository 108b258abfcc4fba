"""Makes a model with a device_map give the one-device answer. The work is done in `placement`."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn

from .. import settings
from ..messages import say
from ..patching.call import Call
from ..placement import attach, findings, peers, upstream, watch, whole


def add_hook_to_module(call: Call) -> Any:
    module = call.argument("module")
    attach.before_hook(module)
    hooked = call()
    attach.after_hook(hooked)
    return hooked


def remove_hook_from_module(call: Call) -> Any:
    module = call()
    attach.release(module)
    whole.release(module)
    return module


def dispatch_model(call: Call) -> Any:
    model, device_map = call.argument("model"), call.argument("device_map")
    with peers.ThroughHost() if _weights_cross_a_bad_link(model, device_map) else contextlib.nullcontext():
        dispatched = call()
    if upstream.hooks_of(model):
        whole.release(model)
        attach.adopt(model)
    else:
        _adopt_if_whole(model, device_map)
    return dispatched


def offload(call: Call) -> Any:
    model = call()
    attach.adopt(model)
    return model


def transformers_device_map(call: Call) -> Any:
    """transformers does not call `dispatch_model` for a map that names one device."""
    device_map = call()
    _adopt_if_whole(call.argument("model"), device_map)
    return device_map


def diffusers_no_split_modules(call: Call) -> Any:
    """diffusers refuses an automatic map to a model that does not say where it can be cut. Now any cut works."""
    try:
        return call()
    except ValueError as error:
        if settings.current.observe or "_no_split_modules" not in str(error):
            raise
    model = call.argument("self")
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = {type(module).__name__ for module in model.modules() if module is not model and _is_block(module)}
    say(f"{type(model).__name__} does not say where it may be split; its innermost blocks are kept whole")
    return sorted(declared | blocks)


def checkpoint(call: Call) -> Any:
    call.replace_argument("recompute_fn", watch.carried(call.argument("recompute_fn")))
    return call()


def reentrant_checkpoint(call: Call) -> Any:
    call.replace_argument("run_function", watch.carried(call.argument("run_function")))
    return call()


def script(call: Call) -> Any:
    """TorchScript would try to compile the hooks on a model that lies on one device."""
    whole.release(call.argument("nn_module"))
    return call()


def _is_block(module: nn.Module) -> bool:
    layers = list(module.children())
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return bool(layers) and not is_container and all(next(layer.children(), None) is None for layer in layers)


def _devices_in(device_map: Any) -> set[Any]:
    """A map that upstream will reject must get upstream's error, so it counts as empty here."""
    if isinstance(device_map, Mapping):
        with contextlib.suppress(RuntimeError, AssertionError, TypeError, ValueError):
            return {upstream.resolve(device) for device in set(device_map.values()) - {"cpu", "disk"}}
    return set()


def _adopt_if_whole(model: nn.Module, device_map: Any) -> None:
    is_whole = isinstance(device_map, Mapping) and len(set(device_map.values())) == 1
    if is_whole and any(map(findings.is_accelerator, _devices_in(device_map))):
        whole.adopt(model)


def _weights_cross_a_bad_link(model: nn.Module, device_map: Any) -> bool:
    sources = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    return any(map(findings.is_accelerator, sources)) and peers.any_corrupt(sources, _devices_in(device_map))
