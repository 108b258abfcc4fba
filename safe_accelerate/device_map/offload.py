"""Offloaded weights. Between calls a module holds only a placeholder on the meta device, which has no values."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..compat import accelerate_hooks, frames, torch_internals
from ..compat.torch_internals import PLAIN
from ..tensors.nested import ATOMS, substitute, tensors_in
from . import lost_gradients, messages
from .placement import Placement, Slot
from .writes import memory_of, name_of, written_by

_VIEWS = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_NEEDS_NO_VALUES = frozenset(
    "size dim ndimension numel nelement stride element_size storage_offset is_contiguous is_floating_point is_complex"  # noqa: SIM905
    " is_signed is_inference is_same_size get_device data_ptr untyped_storage result_type requires_grad_ register_hook"
    " __len__ __hash__ __repr__ __format__ __dir__ __set__ __delete__ __deepcopy__ __reduce_ex__".split()
)
_USES_ONLY_THE_SHAPE = frozenset({"view_as", "expand_as", "reshape_as"})


# Keyed by id. A parent may hold a placeholder while the weight's own module has the real weight loaded.
_placeholders: dict[int, Slot] = {}
# The weights loaded for a single operation, keyed by the id of the storage, which their views share.
_loaded: dict[int, Slot] = {}
_meta_for: dict[torch.device, torch.device] = {}


class LoadedWeights:
    """A module's weights, held on its device for as long as any thread is inside it."""

    def __init__(self, module: nn.Module, state: Placement, hook: Any, slots: Sequence[Slot]) -> None:
        self._module, self._state, self._hook = module, state, hook
        self._weights: list[tuple[Slot, dict[str, Any], Any, Tensor, int | None]] = []
        with state.loading:
            places = [(slot, table, table.get(slot.attribute)) for slot in slots for table in [slot.table()]]
            self._is_ours = not state.users and _load_plain(hook, places)
            if not (state.users or self._is_ours):
                hook.pre_forward(module)
            state.users += 1
        for slot, table, placeholder in places:
            if placeholder is not None and (weight := table[slot.attribute]) is not None:
                self._weights.append((slot, table, placeholder, weight, torch_internals.version(weight)))
                if id(placeholder) not in _placeholders and placeholder.is_meta:
                    _register(placeholder, slot)
                if torch.is_grad_enabled():
                    _warn_on_gradient(state, slot, weight)

    def release(self) -> None:
        """Unloads the weights if no other call is using them, and warns if the module has changed any."""
        written = []
        # Reusing the placeholders is faster than upstream's making new ones. But upstream must unload whatever it
        # loaded itself, or the model cannot be compiled later.
        reusable = self._is_ours
        for slot, table, old, weight, version in self._weights:
            if torch_internals.version(weight) != version:
                written.append((slot, weight))
            untouched = table.get(slot.attribute) is weight and old.dtype == weight.dtype
            reusable = reusable and untouched
        with self._state.loading:
            self._state.users -= 1
            if self._state.users:
                return
            if reusable:
                for slot, table, old, _, _ in self._weights:
                    table[slot.attribute] = old
            else:
                self._hook.post_forward(self._module, None)
        for slot, weight in written:
            stored = slot.hook.weights_map[slot.key]
            if not torch.equal(stored.cpu().to(weight.dtype), weight.detach().cpu()):
                name = self._state.name
                summary = f"{name} changed the offloaded tensor {slot.path}, and offloading drops the change."
                advice = messages.keep_resident(slot.path, weight.device)
                if not isinstance(weight, nn.Parameter):
                    advice = "Pass offload_buffers=False, so that it stays in memory."
                    advice += " If the model is not being trained, call eval() on it." * self._module.training
                messages.warn(self._state, "lost write", summary, advice, [weight.device])


def _register(placeholder: Tensor, slot: Slot) -> None:
    weakref.finalize(placeholder, _placeholders.pop, id(placeholder), None)
    _placeholders[id(placeholder)] = slot


def load_weight(
    weights: Any,
    key: str,
    like: Tensor,
    device: Any,
    copy: bool = False,
    accepts: Callable[[Tensor], bool] | None = None,
) -> Tensor | None:
    """Returns the stored values for the placeholder `like`, on `device`, or None if no stored values fit it."""
    try:
        stored: Tensor | None = weights[key]
    except KeyError:
        return None
    if stored is None or stored.is_meta or stored.shape != like.shape or (accepts and not accepts(stored)):
        return None
    # Convert the dtype on the host, so that the device never holds the wider type.
    return (stored if stored.dtype == like.dtype else stored.to(like.dtype)).to(device, copy=copy)


def _load_plain(hook: Any, places: list[tuple[Slot, dict[str, Any], Any]]) -> bool:
    """Loads plain, untied tensors as upstream would, and returns whether it could.

    Skipping upstream's search for the tensors saves enough time to offset the retry mode.
    """
    has_run = getattr(hook, "tied_pointers_to_remove", None) == set()
    device = places[0][0].device if places else None
    if not has_run or device is None or hook.tied_params_names:
        return False
    kinds = PLAIN if hook.offload_buffers else (nn.Parameter,)
    tied = hook.tied_params_map or ()

    def is_plain(stored: Tensor) -> bool:
        return type(stored) in PLAIN and not (tied and stored.data_ptr() in tied)

    for _, _, old in places:
        if type(old) not in kinds or not old.is_meta or old.dtype == torch.int8:
            return False
    for slot, table, old in places:
        if (new := load_weight(hook.weights_map, slot.key, old, device, accepts=is_plain)) is None:
            return False
        table[slot.attribute] = nn.Parameter(new, old.requires_grad) if type(old) is nn.Parameter else new.detach()
    if messages.is_accelerator(device):
        accelerate_hooks.clear_device_cache()
    return True


def _warn_on_gradient(state: Placement, slot: Slot, weight: Tensor) -> None:
    if weight.requires_grad and "lost gradient" not in state.reported:
        shape, device = weight.shape, weight.device
        weight.register_hook(lambda _gradient: lost_gradients.note(state, slot, shape, device))


def is_concerned(args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> bool:
    """Returns whether a `PlaceholderLoader` has to look at an operation. This runs before every operation."""
    for value in args:
        kind = type(value)
        if kind is Tensor or (kind not in ATOMS and isinstance(value, Tensor)):
            if value.is_meta:
                return True
        elif kind is tuple or kind is list:
            if is_concerned(value):
                return True
        elif kind is torch.device and value.type == "meta":
            return True
    return is_concerned(kwargs.values()) if kwargs else bool(_loaded)


def _takes_no_values(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if _is_factory(name) and kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type != "meta"
    return name in _NEEDS_NO_VALUES or (name == "type" and len(args) == 1 and not kwargs)


def _is_factory(name: str) -> bool:
    return name.endswith("_like") or name in ("new_zeros", "new_ones", "new_full", "new_empty")


def needs_no_values(name: str, result: object) -> bool:
    """Returns whether a traced operation works on placeholders, because it does not read their values."""
    if name in _USES_ONLY_THE_SHAPE or _is_factory(name):
        return not getattr(result, "is_meta", False)
    return name in _NEEDS_NO_VALUES or name in torch_internals.RETURNS_AN_ALIAS


class PlaceholderLoader:
    """Gives one module's forward pass the values behind the placeholders that it touches."""

    def __init__(self, state: Placement, slots: Sequence[Slot], observe: bool) -> None:
        self._state, self._slots, self._observe = state, slots, observe

    def call(self, run: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operation after loading its weights, since many kernels accept a meta operand and return garbage."""
        name = name_of(function)
        if name == "__get__" and (name := getattr(function.__self__, "__name__", "")) not in _VIEWS:
            return self._device_of(args[0]) if name == "device" else function(*args)
        if _takes_no_values(name, args, kwargs) or frames.called_by_loader():
            return function(*args, **kwargs)
        if name in torch_internals.RETURNS_AN_ALIAS and args and args[0].is_meta and (slot := self._slot_of(args[0])):
            # An alias is often wanted only for its dtype, so the weight is not loaded yet.
            _register(alias := function(*args), slot)
            return alias
        if written := self._offloaded_among(written_by(function, args, kwargs), name, kwargs):
            return self._write(run, function, args, kwargs, written)
        if name in _USES_ONLY_THE_SHAPE:
            return run(function, (self._real(args[0]), *args[1:]), kwargs)
        args, kwargs = substitute((args, kwargs), self._real)
        result = run(function, args, kwargs)
        if isinstance(result, Tensor) and not result.is_meta:
            self._refuse_garbage(name, tensors_in((args, kwargs)))
        return result

    def _refuse_garbage(self, name: str, operands: list[Tensor]) -> None:
        devices = {operand.device for operand in operands}
        if len(devices) > 1 and torch.device("meta") in devices and not self._observe:
            state = self._state
            summary = f"{name} in {state.name} reads a tensor on the meta device, which holds no values."
            advice = f"It probably comes from an offloaded weight. {messages.keep_together(state, devices)}"
            messages.refuse(state, summary, advice, devices)

    def load(self, placeholder: Tensor) -> Tensor:
        """Returns the weight that a meta tensor stands for, or the same tensor if it stands for none.

        If the weight cannot be loaded, this raises SafeAccelerateError, except under OBSERVE.
        """
        slot = self._slot_of(placeholder)
        if slot is None:
            return placeholder
        state, device = self._state, slot.device
        if device is None:
            summary = f"{state.name} uses {slot.path}, which is on the meta device and has no stored values."
            advice = "Load or initialise it, and give its module an entry in the device_map."
            messages.refuse(state, summary, advice, [placeholder.device])
        elif self._observe or type(placeholder) not in PLAIN:
            summary = f"{state.name} reads the offloaded weight {slot.path} without calling its module."
            advice = messages.keep_resident(slot.path, device)
            advice += " Or list the parent's class in preload_module_classes."
            messages.refuse(state, summary, advice, [placeholder.device, device])
        else:
            return self._fetch(slot, placeholder)
        return placeholder

    def _read(self, slot: Slot, placeholder: Tensor) -> Tensor:
        state, device = self._state, slot.device
        assert device is not None
        if (weight := load_weight(slot.hook.weights_map, slot.key, placeholder, device, copy=True)) is None:
            summary = f"{state.name} reads the offloaded weight {slot.path}, and no stored values fit it."
            messages.refuse(state, summary, messages.keep_resident(slot.path, device), [placeholder.device, device])
        return cast(Tensor, weight).detach()

    def _fetch(self, slot: Slot, placeholder: Tensor) -> Tensor:
        state, weight = self._state, self._read(slot, placeholder)
        storage = weight.untyped_storage()
        _loaded[id(storage)] = slot
        weakref.finalize(storage, _loaded.pop, id(storage), None)
        if placeholder.requires_grad and torch.is_grad_enabled():
            _warn_on_gradient(state, slot, weight.requires_grad_())
        state.needed_repair = True
        text = f"{state.name} reads the offloaded weight {slot.path} directly; such weights are now loaded for each use"
        messages.repaired(state, "offloaded read", text)
        return weight

    def _slot_of(self, placeholder: Tensor) -> Slot | None:
        slot = next((slot for slot in self._slots if slot.table().get(slot.attribute) is placeholder), None)
        return slot or _placeholders.get(id(placeholder))

    def _real(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.load(value) if value.is_meta else value
        if type(value) is torch.device:
            for device, meta in _meta_for.items():
                if value is meta:
                    self._state.needed_repair = True
                    text = f"{self._state.name} sends a tensor to an offloaded weight's device; it now goes to {device}"
                    messages.repaired(self._state, "offloaded device", text)
                    return device
        return value

    def _device_of(self, tensor: Tensor) -> torch.device:
        """Returns `tensor.device`.

        For a placeholder it is still "meta", which models test for to avoid fused kernels, but it is a specific object
        that `_real` maps back to the real device.
        """
        slot = self._slot_of(tensor) if tensor.is_meta and not self._observe else None
        device = slot and slot.device
        if not device or frames.called_by_loader():
            return tensor.device
        return _meta_for.setdefault(device, torch.device("meta"))

    def _offloaded_among(self, targets: list[Tensor], name: str, kwargs: dict[str, Any]) -> dict[Tensor, Slot]:
        if name.endswith("_norm") and not kwargs.get("training", kwargs.get("use_input_stats", True)):
            return {}
        slots = {each: self._slot_of(each) if each.is_meta else _loaded.get(id(memory_of(each))) for each in targets}
        return {target: slot for target, slot in slots.items() if slot is not None and slot.device is not None}

    def _write(
        self, run: Callable[..., Any], function: Any, args: Any, kwargs: dict[str, Any], written: dict[Tensor, Slot]
    ) -> Any:
        """Tries a write to offloaded weights, and refuses it if their values change, since the change would be lost.

        A write that changes nothing, like a division by 1, is allowed.
        """
        if self._observe or any(type(target) not in PLAIN for target in written):
            self._refuse_write(function, next(iter(written.values())))
            return function(*args, **kwargs)
        loaded = {id(each): self._read(slot, each) if each.is_meta else each for each, slot in written.items()}
        before = {key: each.clone() for key, each in loaded.items()}
        result = run(function, *substitute((args, kwargs), lambda each: self._real(loaded.get(id(each), each))))
        for target, slot in written.items():
            if not torch.equal(loaded[id(target)], before[id(target)]):
                self._refuse_write(function, slot)
            result = target if result is loaded[id(target)] else result
        return result

    def _refuse_write(self, function: Any, slot: Slot) -> None:
        state, name = self._state, name_of(function)
        summary = f"{state.name} writes to the offloaded weight {slot.path} with {name}; the write would be lost."
        messages.refuse(state, summary, messages.keep_resident(slot.path, slot.device), filter(None, [slot.device]))
