"""Guards the calls that split a model, and adds our entry points to its modules or removes them.

Each guard runs on the caller's thread, makes upstream's call and returns its result, unless its docstring says
otherwise.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import accelerate_hooks, huggingface, torch_internals
from ..compat.accelerate_hooks import OLD_FORWARD
from ..log import contained, say
from ..patching.call import Call
from ..shutdown import policy
from ..system import signals
from . import disk_weights, entry_points, forward, libraries, messages, peer_copies, single_device
from .placement import ATTRIBUTE, Layout, Placement, ensure_placement


def add_hook_to_module(call: Call) -> Any:
    before_hook(call.argument("module"))
    module = call()
    after_hook(module)
    return module


def remove_hook_from_module(call: Call) -> Any:
    module = call()
    release(module)
    single_device.release(module)
    return module


def dispatch_model(call: Call) -> Any:
    """Guards `dispatch_model`: first fixes misplaced disk weights and checks GPU links, and then adopts the model."""
    model, device_map = call.argument("model"), call.argument("device_map")
    folder, loaded, unstored = call.argument("offload_dir"), [], {}
    if policy.may_act() and isinstance(device_map, Mapping):
        if (index := disk_weights.index_of(call.argument("offload_index"), folder, device_map)) is not None:
            loaded = disk_weights.load_misplaced(model, device_map, index, folder, call.argument("state_dict") or ())
            unstored = disk_weights.never_stored(model, device_map, index)
        elif folder is not None and disk_weights.has_nothing_to_store(model, device_map):
            call.replace_argument("offload_index", {})
    _check_links(model, device_map)
    dispatched = call()
    single_device.release(model)
    if accelerate_hooks.hooks_of(model):
        disk_weights.keep_in_memory(model, unstored)
        adopt(model)
    elif _names_one_accelerator(device_map):
        single_device.adopt(model)
    if loaded:
        say(f"{loaded[0]} was left on disk, against the device_map; such weights are now loaded")
    return dispatched


def load_checkpoint_in_model(call: Call) -> Any:
    """Guards `load_checkpoint_in_model`, and re-ties the weights that offloading to disk has untied."""
    model, device_map = call.argument("model"), call.argument("device_map")
    groups = disk_weights.tied_across_disk(model, device_map) if isinstance(device_map, Mapping) else []
    result = call()
    if policy.may_act():
        disk_weights.tie_placeholders(model, groups)
    return result


def offload(call: Call) -> Any:
    model = call()
    adopt(model)
    return model


def attach_align_device_hook(call: Call) -> Any:
    """Adopts a module that a script offloads by hand. accelerate's own calls are covered by the guards above."""
    result = call()
    if not call.caller().f_globals.get("__name__", "").startswith("accelerate."):
        adopt(call.argument("module"))
    return result


def transformers_device_map(call: Call) -> Any:
    """Adopts a model whose map names one device, for which transformers does not call `dispatch_model`."""
    device_map = call()
    if _names_one_accelerator(device_map):
        single_device.adopt(call.argument("model"))
    return device_map


def diffusers_no_split_modules(call: Call) -> Any:
    """Supplies the classes to keep whole if the model declares none, where diffusers would refuse an automatic map.

    With this library, the model works wherever it is split.
    """
    try:
        return call()
    except ValueError as error:
        if not policy.may_act() or huggingface.NO_SPLIT_MODULES not in str(error):
            raise
    model = call.argument("self")
    say(f"{type(model).__name__} does not say where it may be split; its innermost blocks are kept whole")
    return _classes_to_keep_whole(model)


def peft_model(call: Call) -> Any:
    result = call()
    if Placement.is_in_use and policy.may_act():
        libraries.adopt_peft_wrapper(call.argument("self"), call.argument("model"), call.argument("peft_config"))
    return result


def _names_one_accelerator(device_map: Any) -> bool:
    is_whole = isinstance(device_map, Mapping) and len(set(device_map.values())) == 1
    return is_whole and any(map(messages.is_accelerator, _devices_in(device_map)))


def _check_links(model: nn.Module, device_map: Any) -> None:
    """Checks the links over which dispatching will copy weights that are already on a GPU."""
    sources = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if any(map(messages.is_accelerator, sources)):
        peer_copies.any_corrupt(sources, _devices_in(device_map))


def _classes_to_keep_whole(model: nn.Module) -> list[str]:
    declared = {name for each in model.modules() for name in getattr(each, huggingface.NO_SPLIT_MODULES, None) or ()}
    blocks = {type(module).__name__ for module in model.modules() if module is not model and _is_block(module)}
    return sorted(declared | blocks)


def _is_block(module: nn.Module) -> bool:
    layers = list(module.children())
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return bool(layers) and not is_container and all(next(layer.children(), None) is None for layer in layers)


def _devices_in(device_map: Any) -> set[torch.device]:
    """Returns the map's accelerators. An invalid map gives an empty set, so that upstream raises its own error."""
    if isinstance(device_map, Mapping):
        with signals.suppress(RuntimeError, AssertionError, TypeError, ValueError):
            return {accelerate_hooks.resolve(device) for device in set(device_map.values()) - {"cpu", "disk"}}
    return set()


def before_hook(module: nn.Module) -> None:
    """Removes our entry point, which accelerate would otherwise take for the module's own forward."""
    entry_points.remove(module, forward.entered, ["forward"])


def after_hook(module: nn.Module) -> None:
    """Replaces the forward that accelerate has just installed with `hooked_forward`, if the hook aligns devices."""
    Layout.invalidate_all()
    installed = module.__dict__.get("forward")
    if type(installed) is functools.partial and any(
        map(accelerate_hooks.is_align_hook, accelerate_hooks.hooks_of(module))
    ):
        ours = functools.partial(forward.hooked_forward, module)
        module.__dict__["forward"] = functools.update_wrapper(ours, module.__dict__[OLD_FORWARD])
        ensure_placement(module)


def release(module: nn.Module) -> None:
    """Removes our state and entry points from one module."""
    if module.__dict__.pop(ATTRIBUTE, None) is not None:
        Layout.invalidate_all()
        entry_points.remove(module, forward.entered, module.__dict__)
        entry_points.remove_bound(module, libraries.GENERATE)
        entry_points.remove(module, _convert, [torch_internals.CONVERT])
        for name in [name for name, value in module.__dict__.items() if type(value) is _Mover]:
            del module.__dict__[name]


def adopt(model: nn.Module) -> None:
    """Installs our state and entry points on a model that accelerate has just dispatched or offloaded."""
    state = ensure_placement(model)
    state.path, state.model, state.reported = "", type(model).__name__, set()
    forward.scan(model, dispatching=True)
    if not policy.may_act():
        peer_copies.any_corrupt(state.devices or (), state.devices or ())
        return
    libraries.adopt_generate(model, state)
    if torch_internals.CONVERT not in model.__dict__ and hasattr(model, torch_internals.CONVERT):
        entry_points.install(model, torch_internals.CONVERT, _convert)
    for name, value in list(model.__dict__.items()):
        if hasattr(nn.Module, name) and accelerate_hooks.is_guarded_move(value):
            model.__dict__[name] = _Mover(model, name, value)


def _convert(
    model: nn.Module, name: str, shadowed: None, conversion: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    """Intercepts `_apply` to update the hooks right after a move, since pipelines and compiled code read them."""
    apply = entry_points.behind(model, name, shadowed)
    if forward.is_inactive() or ATTRIBUTE not in model.__dict__:
        return apply(conversion, *args, **kwargs)
    # to_empty() comes here too, so a result that differs from its source proves nothing.
    result = apply(functools.partial(peer_copies.convert, conversion, keeps_values=False), *args, **kwargs)
    with contained("the scan of a split model"):
        forward.scan(model)
    return result


class _Mover:
    """Replaces accelerate's `model.to`, a closure that would move the original when called on a deep copy."""

    def __init__(self, model: nn.Module, name: str, upstream_mover: Callable[..., Any] | None) -> None:
        self._model, self.__name__, self._upstream = model, name, upstream_mover

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._upstream is not None:
            return self._upstream(*args, **kwargs)
        for path, parameter in self._model.named_parameters():
            if parameter.is_meta:
                state = ensure_placement(self._model)
                summary = f"{state.name} cannot be moved, because {path} is offloaded."
                messages.refuse(state, summary, messages.keep_resident(path, None), [torch.device("meta")])
        return entry_points.behind(self._model, self.__name__, None)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mover, (self._model, self.__name__, None)


setattr(_Mover, accelerate_hooks.ADDED, True)
