"""Offloaded weights. Between calls a module holds only a placeholder on the meta device, which has no values."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import findings, private, upstream
from .copies import memory_of
from .nested import ATOMS
from .operands import operands_of, substitute
from .state import Placement
from .writes import name_of, written_by

_VIEWS = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_NEEDS_NO_VALUES = frozenset(
    "size dim ndimension numel nelement stride element_size storage_offset is_contiguous is_floating_point is_complex"  # noqa: SIM905
    " is_signed is_inference is_same_size get_device data_ptr untyped_storage result_type requires_grad_ register_hook"
    " __len__ __hash__ __repr__ __format__ __dir__ __set__ __delete__ __deepcopy__ __reduce_ex__".split()
)
_USES_ONLY_THE_SHAPE = frozenset({"view_as", "expand_as", "reshape_as"})
_ALIASES = frozenset({"data", "detach", "_get_data_attr"})
_RELAYS = ("safe_accelerate.", "torch.overrides", "torch._tensor", "torch.utils._device")
# They handle placeholders on purpose, to load, unload, list or copy a model.
_BOOKKEEPERS = ("accelerate.", "torch.nn.modules.module", "torch.nn.parameter")


class Slot(NamedTuple):
    """Where a placeholder stands, and where its values are kept."""

    owner: "weakref.ref[nn.Module]"
    table_of: Callable[[nn.Module], dict[str, Tensor | None]]
    attribute: str
    path: str
    hook: Any  # None for a meta tensor that nothing offloaded
    key: str

    def table(self) -> dict[str, Tensor | None]:
        owner = self.owner()
        return {} if owner is None else self.table_of(owner)

    @property
    def device(self) -> torch.device | None:
        target = self.hook and self.hook.execution_device
        return None if target is None else upstream.resolve(target)


_placeholders: dict[int, Slot] = {}  # by id: a parent may hold one while its module has the real weight
_on_loan: dict[int, Slot] = {}  # by the id of a loaded weight's storage, which its views share
_meta_for: dict[torch.device, torch.device] = {}


class Loaded:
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
                self._weights.append((slot, table, placeholder, weight, private.version(weight)))
                if id(placeholder) not in _placeholders and placeholder.is_meta:
                    _register(placeholder, slot)
                if torch.is_grad_enabled():
                    _mind_gradient(state, slot, weight)

    def release(self) -> None:
        written = []
        # Upstream makes new placeholders, which is slow. It must unload what it loaded, or it cannot compile later.
        reusable = self._is_ours
        for slot, table, old, weight, version in self._weights:
            if private.version(weight) != version:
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
                summary = (
                    f"{self._state.name} changed the offloaded tensor {slot.path}, and offloading drops the change."
                )
                advice = findings.keep_resident(slot.path, weight.device)
                findings.warn(self._state, "lost write", summary, advice, [weight.device])


def _register(placeholder: Tensor, slot: Slot) -> None:
    weakref.finalize(placeholder, _placeholders.pop, id(placeholder), None)
    _placeholders[id(placeholder)] = slot


def _load_plain(hook: Any, places: list[tuple[Slot, dict[str, Any], Any]]) -> bool:
    """Load plain, untied tensors as upstream would, without its search for them. This pays for the watch."""
    has_run = getattr(hook, "tied_pointers_to_remove", None) == set()
    device = places[0][0].device if places else None
    if not has_run or device is None or hook.tied_params_names:
        return False
    kinds = private.PLAIN if hook.offload_buffers else (nn.Parameter,)
    tied = hook.tied_params_map or ()
    for _, _, old in places:
        if type(old) not in kinds or not old.is_meta or old.dtype == torch.int8:
            return False
    for slot, table, old in places:
        stored = hook.weights_map[slot.key]
        if type(stored) not in private.PLAIN or stored.shape != old.shape or (tied and stored.data_ptr() in tied):
            return False
        # The host converts the type, so that the device never holds the wider one.
        new = (stored if stored.dtype == old.dtype else stored.to(old.dtype)).to(device)
        table[slot.attribute] = nn.Parameter(new, old.requires_grad) if type(old) is nn.Parameter else new.detach()
    if findings.is_accelerator(device):
        upstream.clear_device_cache()
    return True


def _mind_gradient(state: Placement, slot: Slot, weight: Tensor) -> None:
    if not (weight.requires_grad and torch.is_grad_enabled()) or "lost gradient" in state.said:
        return
    device = weight.device

    def on_gradient(_gradient: Tensor) -> None:
        summary = f"The offloaded weight {slot.path} of {state.model} gets a gradient that is dropped: it cannot train."
        advice = f"{findings.keep_resident(slot.path, device)} If it need not train, call requires_grad_(False) on it."
        findings.warn(state, "lost gradient", summary, advice, [device])

    weight.register_hook(on_gradient)


def is_concerned(args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> bool:
    """Whether a `Reader` has to look at an operation. This runs before every one."""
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
    return is_concerned(kwargs.values()) if kwargs else bool(_on_loan)


def _takes_no_values(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if _is_factory(name) and kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type != "meta"
    return name in _NEEDS_NO_VALUES or (name == "type" and len(args) == 1 and not kwargs)


def _is_factory(name: str) -> bool:
    return name.endswith("_like") or name in ("new_zeros", "new_ones", "new_full", "new_empty")


def needs_no_values(name: str, result: object) -> bool:
    """For an operation that the compiler has traced."""
    if name in _USES_ONLY_THE_SHAPE or _is_factory(name):
        return not getattr(result, "is_meta", False)
    return name in _NEEDS_NO_VALUES or name in _ALIASES


def _caller_keeps_books() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_RELAYS):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith(_BOOKKEEPERS))


class Reader:
    """Gives one module's forward pass the values behind the placeholders that it touches."""

    def __init__(self, state: Placement, slots: Sequence[Slot], observe: bool) -> None:
        self._state, self._slots, self._observe = state, slots, observe

    def call(self, run: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This comes before the operation, because many kernels take a meta operand and return garbage."""
        name = name_of(function)
        if name == "__get__" and (name := getattr(function.__self__, "__name__", "")) not in _VIEWS:
            return self._device_of(args[0]) if name == "device" else function(*args)
        if _takes_no_values(name, args, kwargs) or _caller_keeps_books():
            return function(*args, **kwargs)
        if name in _ALIASES and args and args[0].is_meta and (slot := self._slot_of(args[0])):
            _register(alias := function(*args), slot)  # often only for its dtype, so it is not loaded yet
            return alias
        if written := self._offloaded_among(written_by(function, args, kwargs), name, kwargs):
            return self._write(run, function, args, kwargs, written)
        if name in _USES_ONLY_THE_SHAPE:
            return run(function, (self._real(args[0]), *args[1:]), kwargs)
        args, kwargs = substitute((args, kwargs), self._real)
        result = run(function, args, kwargs)
        if isinstance(result, Tensor) and not result.is_meta:
            self._refuse_garbage(name, operands_of(args, kwargs))
        return result

    def _refuse_garbage(self, name: str, operands: list[Tensor]) -> None:
        devices = {operand.device for operand in operands}
        if len(devices) > 1 and torch.device("meta") in devices and not self._observe:
            state = self._state
            summary = f"{name} in {state.name} reads a tensor on the meta device, which holds no values."
            advice = f"It probably comes from an offloaded weight. {findings.keep_together(state, devices)}"
            findings.refuse(state, summary, advice, devices)

    def load(self, placeholder: Tensor) -> Tensor:
        """The weight that a meta tensor stands for, or the same tensor if it stands for none."""
        slot = self._slot_of(placeholder)
        if slot is None:
            return placeholder
        state, device = self._state, slot.device
        if device is None:
            summary = f"{state.name} uses {slot.path}, which is on the meta device and has no stored values."
            advice = "Load or initialise it, and give its module an entry in the device_map."
            findings.refuse(state, summary, advice, [placeholder.device])
        elif self._observe or type(placeholder) not in private.PLAIN:
            summary = f"{state.name} reads the offloaded weight {slot.path} without calling its module."
            advice = (
                f"{findings.keep_resident(slot.path, device)} Or list the parent's class in preload_module_classes."
            )
            findings.refuse(state, summary, advice, [placeholder.device, device])
        else:
            return self._fetch(slot, placeholder)
        return placeholder

    def _read(self, slot: Slot, placeholder: Tensor) -> Tensor:
        state, device = self._state, slot.device
        assert device is not None
        try:
            stored = slot.hook.weights_map[slot.key]
        except KeyError:
            stored = None
        if stored is None or stored.is_meta or stored.shape != placeholder.shape:
            summary = f"{state.name} reads the offloaded weight {slot.path}, and no stored values fit it."
            findings.refuse(state, summary, findings.keep_resident(slot.path, device), [placeholder.device, device])
        weight: Tensor = stored.detach().to(placeholder.dtype).to(device, copy=True)
        return weight

    def _fetch(self, slot: Slot, placeholder: Tensor) -> Tensor:
        state, weight = self._state, self._read(slot, placeholder)
        storage = weight.untyped_storage()
        _on_loan[id(storage)] = slot
        weakref.finalize(storage, _on_loan.pop, id(storage), None)
        if placeholder.requires_grad and torch.is_grad_enabled():
            _mind_gradient(state, slot, weight.requires_grad_())
        state.needed_repair = True
        text = f"{state.name} reads the offloaded weight {slot.path} directly; such weights are now loaded for each use"
        findings.repaired(state, "offloaded read", text)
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
                    findings.repaired(self._state, "offloaded device", text)
                    return device
        return value

    def _device_of(self, tensor: Tensor) -> torch.device:
        """Models test for "meta" to avoid fused kernels, so it stays the answer: an object that `_real` will know."""
        slot = self._slot_of(tensor) if tensor.is_meta and not self._observe else None
        device = slot and slot.device
        if not device or _caller_keeps_books():
            return tensor.device
        return _meta_for.setdefault(device, torch.device("meta"))

    def _offloaded_among(self, targets: list[Tensor], name: str, kwargs: dict[str, Any]) -> dict[Tensor, Slot]:
        if name.endswith("_norm") and not kwargs.get("training", kwargs.get("use_input_stats", True)):
            return {}
        slots = {each: self._slot_of(each) if each.is_meta else _on_loan.get(id(memory_of(each))) for each in targets}
        return {target: slot for target, slot in slots.items() if slot is not None and slot.device is not None}

    def _write(
        self, run: Callable[..., Any], function: Any, args: Any, kwargs: dict[str, Any], written: dict[Tensor, Slot]
    ) -> Any:
        """Offloading drops a write, which is harmless only if it changes nothing, like a division by one."""
        if self._observe or any(type(target) not in private.PLAIN for target in written):
            self._refuse_write(function, next(iter(written.values())))
            return function(*args, **kwargs)
        loans = {id(each): self._read(slot, each) if each.is_meta else each for each, slot in written.items()}
        before = {key: loan.clone() for key, loan in loans.items()}
        result = run(function, *substitute((args, kwargs), lambda each: self._real(loans.get(id(each), each))))
        for target, slot in written.items():
            if not torch.equal(loans[id(target)], before[id(target)]):
                self._refuse_write(function, slot)
            result = target if result is loans[id(target)] else result
        return result

    def _refuse_write(self, function: Any, slot: Slot) -> None:
        state, name = self._state, name_of(function)
        summary = f"{state.name} writes to the offloaded weight {slot.path} with {name}; the write would be lost."
        findings.refuse(state, summary, findings.keep_resident(slot.path, slot.device), filter(None, [slot.device]))
