"""Finds out where a module's tensors really are, and updates its state and its hook to match."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import accelerate_hooks, torch_internals
from ..shutdown import policy
from ..tensors.nested import ATOMS, tensors_behind
from . import messages
from .arguments import is_host_scalar
from .placement import TRIAL_CALLS, Layout, Placement, SampleTensor, Slot, ensure_placement, placement_of

# A torch function mode turns off these layers' fused paths, which would change their results in the last bits.
FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MOST_KINDS = 16  # Without a limit, arguments that never repeat would keep a model on trial forever.


class _Node:
    """One module during a scan."""

    def __init__(self, module: nn.Module, path: str) -> None:
        self.module, self.path = module, path
        self.children: list[_Node] = []
        self.hooks = accelerate_hooks.hooks_of(module)
        aligning = [
            hook for hook in self.hooks if accelerate_hooks.is_align_hook(hook) and hook.execution_device is not None
        ]
        self.hook = aligning[-1] if aligning else None
        self.hooked = bool(self.hooks)  # this module or any below it has a hook
        self.fused = isinstance(module, FUSED)  # this module or any below it is a fused layer
        self.devices: set[torch.device] = set()
        self.loaders: set[int] = set()  # the hooks that load the placeholders below it
        self.supplied: set[int] = set()  # the hooks that have run by the time its forward does
        self.sample: SampleTensor | None = None
        self.owns_tensors = False
        self.moved = False  # its devices have changed since the last scan
        self.goes_with: SampleTensor | None = None  # a module with no tensors follows this tensor of its parent

    def absorb(self, child: "_Node") -> None:
        self.children.append(child)
        self.hooked |= child.hooked
        self.fused |= child.fused
        self.devices |= child.devices
        self.loaders |= child.loaders
        self.sample = self.sample or child.sample


class LayoutScan:
    """Updates the state and the hook of every module below `root` to match its tensors. The result is in `layout`."""

    def __init__(
        self, root: nn.Module, install_entry_points: Callable[[nn.Module, bool], None], dispatching: bool
    ) -> None:
        self._root = ensure_placement(root)
        self._install_entry_points = install_entry_points
        self._dispatching = dispatching
        self._nodes: dict[int, _Node] = {}
        self._slots: list[Slot] = []
        self._updated: set[int] = set()
        self._update(self._visit(root, self._root.path, None), exposed=True)
        if policy.may_act():
            accelerate_hooks.forget_dead_addresses({slot.hook for slot in self._slots if slot.hook is not None})
        self.layout = self._root.layout = Layout([node.module for node in self._nodes.values()], self._slots)

    def _visit(self, module: nn.Module, path: str, preloader: tuple[Any, str] | None) -> _Node:
        if id(module) in self._nodes:
            return self._nodes[id(module)]
        node = self._nodes[id(module)] = _Node(module, path)
        offloading = next((hook for hook in node.hooks if accelerate_hooks.offloads(hook)), None)
        node.supplied = {id(hook) for hook in (*node.hooks, *(preloader or ())[:1])}
        loader, prefix = (offloading, "") if offloading else preloader or (None, "")
        for name, tensor, is_parameter in _own_tensors(module):
            node.owns_tensors = True
            table_of = torch_internals.parameters if is_parameter else torch_internals.buffers
            if tensor.is_meta or (loader is not None and (is_parameter or _offloads_buffer(loader, module, name))):
                slot = Slot(weakref.ref(module), table_of, name, _join(path, name), loader, prefix + name)
                self._slots.append(slot)
                node.loaders.add(id(loader))
                node.devices.update(filter(None, [slot.device]))
            elif is_parameter or not is_host_scalar(tensor):
                node.devices.add(tensor.device)
                if loader is None:
                    node.sample = node.sample or SampleTensor(weakref.ref(module), table_of, name, tensor.device)
        for name, child in torch_internals.submodules(module).items():
            if child is not None:
                below = (loader, f"{prefix}{name}.") if loader is not None and loader.place_submodules else None
                node.absorb(self._visit(child, _join(path, name), below))
        return node

    def _update(self, node: _Node, exposed: bool) -> None:
        """Updates a module and its children.

        `exposed` means that its caller spans devices, and may pass tensors from any.
        """
        if id(node) in self._updated:
            return
        self._updated.add(id(node))
        module = node.module
        mixed = len(node.devices) > 1 or not node.loaders <= node.supplied
        holds_tensors = bool(node.devices or node.loaders)
        callable_ = type(module).forward is not nn.Module.forward
        if placement_of(module) or node.hooks or (holds_tensors and (mixed or exposed)):
            spans = self._place(node, mixed)
            self._install_entry_points(module, spans)
            exposed = spans or (exposed and not callable_)
        for child in node.children:
            if not (child.devices or child.loaders):
                child.goes_with = node.goes_with or (node.sample if node.moved and len(node.devices) == 1 else None)
            self._update(child, exposed)

    def _place(self, node: _Node, mixed: bool) -> bool:
        module, root = node.module, self._root
        state = ensure_placement(module)
        state.path, state.model, state.reported = node.path, root.model, root.reported
        state.skip_keys = accelerate_hooks.skipped_keys(node.hook) if node.hook is not None else root.skip_keys
        first = state.devices is None
        moved = node.moved = not first and state.devices != frozenset(node.devices)
        state.added_later = not self._dispatching and (first or state.added_later)
        home = self._follow(node, state, moved) if node.hook is not None else self._receive(node, state, mixed)
        spans = mixed or home is None or not node.devices <= {home}
        only_chains = type(module).forward is nn.TransformerEncoder.forward
        if only_chains or (isinstance(module, FUSED) and not mixed):
            spans = False
        if first or moved or spans != state.spans:
            state.on_trial, state.trial_calls = not _is_plain(module), TRIAL_CALLS
            state.needed_repair &= not moved
            Layout.invalidate_all()
        state.fast_path_hook = None
        state.offloads_below, state.fused_below = not node.loaders <= node.supplied, node.fused
        state.devices, state.spans, state.sample = frozenset(node.devices), spans, node.sample
        return spans

    def _follow(self, node: _Node, state: Placement, moved: bool) -> torch.device:
        """Points a stale hook at its module's tensors, and returns its device.

        A device that still works is left alone.
        """
        assert node.hook is not None
        home = accelerate_hooks.resolve(node.hook.execution_device)
        stale = home not in node.devices and (moved or node.owns_tensors or node.goes_with is not None)
        sample = node.sample or node.goes_with
        if not stale or sample is None or sample.device == home:
            return home
        if node.hook.offload or home.type == "meta" or not policy.may_act():
            return home
        node.hook.execution_device = device = sample.device
        text = f"{state.name} is on {device}, not on {home} as its hook says; hooks now follow their modules' tensors"
        # Weight tying moved the weight. The notice waits, because such a module may never be called.
        if self._dispatching:
            state.notice = "stale hook", text
        else:
            messages.repaired(state, "stale hook", text)
        return device

    def _receive(self, node: _Node, state: Placement, mixed: bool) -> torch.device | None:
        """Returns and records the device for the inputs of a module added after dispatch, or None.

        The inputs of a module that upstream itself left unhooked are not moved.
        """
        state.receives_on = None
        movable = state.added_later and not (mixed or node.hooked)
        if movable and node.sample is not None and messages.is_accelerator(node.sample.device):
            state.receives_on = node.sample.device
        return state.receives_on


def _offloads_buffer(hook: Any, module: nn.Module, name: str) -> bool:
    return bool(hook.offload_buffers) and torch_internals.is_persistent(module, name)


def _is_plain(module: nn.Module) -> bool:
    """Returns whether this is one of torch's own layers, which keep no tensors outside their parameters and buffers."""
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return isinstance(module, FUSED) or (is_torchs and not torch_internals.submodules(module))


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    for table, is_parameter in ((torch_internals.parameters(module), True), (torch_internals.buffers(module), False)):
        yield from ((name, tensor, is_parameter) for name, tensor in table.items() if tensor is not None)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def note_call(layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Puts the model's modules on trial again for a new kind of arguments, which can take new code paths."""
    seen = layout.kinds_of_call
    if len(seen) < _MOST_KINDS and (kind := (*map(_kind, args), *kwargs, *map(_kind, kwargs.values()))) not in seen:
        for state in filter(None, map(placement_of, layout.modules())) if seen else ():
            state.trial_calls, state.copied_calls, state.fast_path_hook = TRIAL_CALLS, 0, None
        seen.add(kind)


def _kind(value: Any) -> object:
    kind = type(value)
    if kind is Tensor:
        return value.device, value.ndim
    if kind in ATOMS:
        return value if kind is bool or kind is str else kind
    return kind, *[tensor.device for tensor in tensors_behind((value,))]
