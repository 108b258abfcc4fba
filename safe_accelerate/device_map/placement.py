"""The state that is kept for each module of a dispatched model."""

import copy
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import accelerate_hooks, torch_internals

GUARD = "device_map"
ATTRIBUTE = "_safe_placement"
TRIAL_CALLS = 2  # a language model's first call fills its cache, and the second reads it


class SampleTensor(NamedTuple):
    """One tensor below a module, checked on every call, since a parent may move a child in mid-pass."""

    owner: "weakref.ref[nn.Module]"
    table_of: Callable[[nn.Module], dict[str, Tensor | None]]
    attribute: str
    device: torch.device

    def holds(self) -> bool:
        """Returns whether the tensor is still on the recorded device."""
        reference, table_of, attribute, device = self
        owner = reference()
        tensor = None if owner is None else table_of(owner).get(attribute)
        return tensor is not None and tensor.device == device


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
        return None if target is None else accelerate_hooks.resolve(target)


class Layout:
    """A snapshot of the module tree below one module. It keeps no module or tensor alive."""

    _latest_generation = 0

    @classmethod
    def invalidate_all(cls) -> None:
        """Expires every layout. Layouts overlap, since any submodule can be called directly."""
        cls._latest_generation += 1

    def __init__(self, modules: list[nn.Module], slots: list[Slot]) -> None:
        self.members = frozenset(map(id, modules))
        self.slots = slots
        self.slots_by_hook: defaultdict[int, list[Slot]] = defaultdict(list)
        for slot in slots:
            self.slots_by_hook[id(slot.hook)].append(slot)
        self.kinds_of_call: set[object] = set()
        self._modules = list(map(weakref.ref, modules))
        self._fingerprint = torch_internals.fingerprint(self._modules)
        self._generation = self._latest_generation

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def is_current(self) -> bool:
        is_latest = self._generation == self._latest_generation
        return is_latest and torch_internals.fingerprint(self._modules) == self._fingerprint


@dataclass(eq=False)
class Placement:
    """One module's state. A pickled model holds these fields by position, so new ones go last."""

    is_in_use: ClassVar[bool] = False  # this process has a split model

    path: str = ""  # the module's name within its model
    model: str = ""  # the name of the model's class
    reported: set[str] = field(default_factory=set)  # the topics already reported; shared by the whole model
    skip_keys: tuple[str, ...] = ()  # arguments that are never moved
    devices: frozenset[torch.device] | None = None  # of every tensor below; None before the first scan
    added_later: bool = False  # the module was added after the dispatch
    receives_on: torch.device | None = None  # where the inputs go, if the module has no accelerate hook
    spans: bool = False  # its own code meets several devices, so it runs under the retry mode
    needed_repair: bool = False  # one of its operations needed a repair, so it now always runs under the retry mode
    # A module that seems to be on one device may hold a tensor elsewhere, so its first calls use the retry mode too.
    trial_calls: int = 0  # how many such calls are left
    training: bool = False  # `module.training` as of those calls
    on_trial: bool = False  # False for torch's own layers, which need no trial
    always_checked: bool = False  # a tensor on another device turned up after the trial
    copied_calls: int = 0  # how many calls have had their moved inputs linked to the originals
    shares_inputs: bool = False  # such a link proved necessary, so every call makes them
    offloads_below: bool = False  # its forward can meet a placeholder
    fused_below: bool = False  # it holds a layer that the retry mode would take off its fused path
    keeps_inputs: bool = False  # it stores a moved input, in an attribute or a cache
    mixes_in_generate: bool = False  # a learnt prompt, or a layer's cache, may lie on another device
    notice: tuple[str, str] | None = None  # a repair's topic and text, held back until the module is called

    # The remaining fields refer to live objects, so a copy or a pickle leaves them out.
    sample: SampleTensor | None = field(default=None, init=False)
    layout: Layout | None = field(default=None, init=False)
    fast_path_hook: Any = field(default=None, init=False)  # the module's hook, while its only job is to move inputs
    users: int = field(default=0, init=False)  # how many running calls need the offloaded weights
    loading: Any = field(default_factory=threading.RLock, init=False)

    def __post_init__(self) -> None:
        Placement.is_in_use = True

    @property
    def name(self) -> str:
        return f"{self.model}.{self.path}" if self.path else self.model

    def _kept(self) -> tuple[Any, ...]:
        return tuple(getattr(self, entry.name) for entry in fields(self) if entry.init)

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, self._kept()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placement":
        twin = Placement(*self._kept())
        twin.reported = copy.deepcopy(self.reported, memo)
        return twin


def placement_of(module: nn.Module) -> Placement | None:
    return module.__dict__.get(ATTRIBUTE)


def ensure_placement(module: nn.Module) -> Placement:
    if ATTRIBUTE not in module.__dict__:
        module.__dict__[ATTRIBUTE] = Placement(model=type(module).__name__)
    return module.__dict__[ATTRIBUTE]  # type: ignore[no-any-return]
