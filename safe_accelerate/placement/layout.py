"""Where a module's tensors really are: the survey that finds out, and the quick check that nothing has changed."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import settings
from . import findings, private, upstream
from .nested import is_host_scalar
from .offload import Slot
from .state import TRIAL_CALLS, Placement, ensure_placement, placement_of

# A torch function mode turns their fused paths off, which would change the bits that they return.
FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_generation = 0


def invalidate() -> None:
    """Layouts overlap, since any submodule can be called directly. A change that one of them sees expires them all."""
    global _generation
    _generation += 1


class Anchor(NamedTuple):
    """One tensor below a module, checked on every call, since a parent may move a child in mid-pass."""

    owner: "weakref.ref[nn.Module]"
    table_of: Callable[[nn.Module], dict[str, Tensor | None]]
    attribute: str
    device: torch.device

    def holds(self) -> bool:
        reference, table_of, attribute, device = self
        owner = reference()
        tensor = None if owner is None else table_of(owner).get(attribute)
        return tensor is not None and tensor.device == device


class Layout:
    """The tree below one module. It holds no module or tensor alive."""

    def __init__(self, modules: list[nn.Module], slots: list[Slot]) -> None:
        self.members = frozenset(map(id, modules))
        self.slots = slots
        self.slots_by_hook: defaultdict[int, list[Slot]] = defaultdict(list)
        for slot in slots:
            self.slots_by_hook[id(slot.hook)].append(slot)
        self.kinds_of_call: set[object] = set()
        self._modules = list(map(weakref.ref, modules))
        self._fingerprint = private.fingerprint(self._modules)
        self._generation = _generation

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def is_current(self) -> bool:
        return self._generation == _generation and private.fingerprint(self._modules) == self._fingerprint


class _Node:
    """One module during a survey."""

    def __init__(self, module: nn.Module, path: str) -> None:
        self.module = module
        self.path = path
        self.children: list[_Node] = []
        self.hooks = upstream.hooks_of(module)
        aligning = [hook for hook in self.hooks if upstream.aligns(hook) and hook.execution_device is not None]
        self.hook = aligning[-1] if aligning else None
        self.hooked = bool(self.hooks)  # it or anything below it
        self.fused = isinstance(module, FUSED)  # likewise
        self.devices: set[torch.device] = set()
        self.loaders: set[int] = set()  # the hooks that load the placeholders below it
        self.supplied: set[int] = set()  # the hooks that have run by the time its forward does
        self.anchor: Anchor | None = None
        self.owns_tensors = False
        self.moved = False  # since the last survey
        self.goes_with: Anchor | None = None  # with no tensors to follow, it goes where its parent went

    def absorb(self, child: "_Node") -> None:
        self.children.append(child)
        self.hooked |= child.hooked
        self.fused |= child.fused
        self.devices |= child.devices
        self.loaders |= child.loaders
        self.anchor = self.anchor or child.anchor


class Survey:
    """Brings the state and the hook of every module below `root` in line with its tensors."""

    def __init__(self, root: nn.Module, take_over: Callable[[nn.Module, bool], None], dispatching: bool) -> None:
        self._root = ensure_placement(root)
        self._take_over = take_over
        self._dispatching = dispatching
        self._nodes: dict[int, _Node] = {}
        self._slots: list[Slot] = []
        self._updated: set[int] = set()
        self._update(self._visit(root, self._root.path, None), exposed=True)
        if not settings.current.observe:
            upstream.forget_dead_addresses({slot.hook for slot in self._slots if slot.hook is not None})
        self.layout = self._root.layout = Layout([node.module for node in self._nodes.values()], self._slots)

    def _visit(self, module: nn.Module, path: str, preloader: tuple[Any, str] | None) -> _Node:
        if id(module) in self._nodes:
            return self._nodes[id(module)]
        node = self._nodes[id(module)] = _Node(module, path)
        offloading = next((hook for hook in node.hooks if upstream.offloads(hook)), None)
        node.supplied = {id(hook) for hook in (*node.hooks, *(preloader or ())[:1])}
        loader, prefix = (offloading, "") if offloading else preloader or (None, "")
        for name, tensor, is_parameter in _own_tensors(module):
            node.owns_tensors = True
            table_of = private.parameters if is_parameter else private.buffers
            if tensor.is_meta or (loader is not None and (is_parameter or _offloads_buffer(loader, module, name))):
                slot = Slot(weakref.ref(module), table_of, name, _join(path, name), loader, prefix + name)
                self._slots.append(slot)
                node.loaders.add(id(loader))
                node.devices.update(filter(None, [slot.device]))
            elif is_parameter or not is_host_scalar(tensor):
                node.devices.add(tensor.device)
                if loader is None:
                    node.anchor = node.anchor or Anchor(weakref.ref(module), table_of, name, tensor.device)
        for name, child in private.children(module).items():
            if child is not None:
                below = (loader, f"{prefix}{name}.") if loader is not None and loader.place_submodules else None
                node.absorb(self._visit(child, _join(path, name), below))
        return node

    def _update(self, node: _Node, exposed: bool) -> None:
        """`exposed`: the caller spans devices, so this module may be handed tensors from any of them."""
        if id(node) in self._updated:
            return
        self._updated.add(id(node))
        module = node.module
        mixed = len(node.devices) > 1 or not node.loaders <= node.supplied
        holds_tensors = bool(node.devices or node.loaders)
        callable_ = type(module).forward is not nn.Module.forward
        if placement_of(module) or node.hooks or (holds_tensors and (mixed or exposed)):
            spans = self._place(node, mixed)
            self._take_over(module, spans)
            exposed = spans or (exposed and not callable_)
        for child in node.children:
            if not (child.devices or child.loaders):
                child.goes_with = node.goes_with or (node.anchor if node.moved and len(node.devices) == 1 else None)
            self._update(child, exposed)

    def _place(self, node: _Node, mixed: bool) -> bool:
        module, root = node.module, self._root
        state = ensure_placement(module)
        state.path, state.model, state.said = node.path, root.model, root.said
        state.skip_keys = upstream.skipped_keys(node.hook) if node.hook is not None else root.skip_keys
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
            invalidate()
        state.routine_hook = None
        state.offloads_below, state.fused_below = not node.loaders <= node.supplied, node.fused
        state.devices, state.spans, state.anchor = frozenset(node.devices), spans, node.anchor
        return spans

    def _follow(self, node: _Node, state: Placement, moved: bool) -> torch.device:
        """Point a hook at its module's tensors. A choice that upstream made and that still works is left alone."""
        assert node.hook is not None
        home = upstream.resolve(node.hook.execution_device)
        stale = home not in node.devices and (moved or node.owns_tensors or node.goes_with is not None)
        anchor = node.anchor or node.goes_with
        if not stale or anchor is None or anchor.device == home:
            return home
        if node.hook.offload or home.type == "meta" or settings.current.observe:
            return home
        node.hook.execution_device = device = anchor.device
        text = f"{state.name} is on {device}, not on {home} as its hook says; hooks now follow their modules' tensors"
        if self._dispatching:  # tying moved its weight, and such a module may never be called
            state.notice = "stale hook", text
        else:
            findings.repaired(state, "stale hook", text)
        return device

    def _receive(self, node: _Node, state: Placement, mixed: bool) -> torch.device | None:
        """A module added after dispatch gets its inputs moved. Upstream left the others unhooked, and they stay so."""
        state.receives_on = None
        movable = state.added_later and not (mixed or node.hooked)
        if movable and node.anchor is not None and findings.is_accelerator(node.anchor.device):
            state.receives_on = node.anchor.device
        return state.receives_on


def _offloads_buffer(hook: Any, module: nn.Module, name: str) -> bool:
    return bool(hook.offload_buffers) and private.is_persistent(module, name)


def _is_plain(module: nn.Module) -> bool:
    """torch's own layers keep no stray tensors."""
    return isinstance(module, FUSED) or (
        type(module).__module__.startswith("torch.nn.") and not private.children(module)
    )


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    for table, is_parameter in ((private.parameters(module), True), (private.buffers(module), False)):
        yield from ((name, tensor, is_parameter) for name, tensor in table.items() if tensor is not None)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
