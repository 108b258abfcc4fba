"""What is remembered about each module of a dispatched model."""

import copy
import threading
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from .layout import Anchor, Layout

GUARD = "device_map"
ATTRIBUTE = "_safe_placement"
TRIAL_CALLS = 2  # a language model's first call fills its cache, and the second reads it


@dataclass(eq=False)
class Placement:
    path: str = ""
    model: str = ""  # the class at the root of the path
    said: set[str] = field(default_factory=set)  # shared by the whole model
    skip_keys: tuple[str, ...] = ()
    devices: frozenset[torch.device] | None = None  # of every tensor below; None before the first survey
    added_later: bool = False
    receives_on: torch.device | None = None  # for a module that has no hook of accelerate's
    spans: bool = False
    needed_repair: bool = False
    # A module that seems to lie on one device may hold a stray tensor anywhere, so its first calls are watched.
    trial_calls: int = 0
    training: bool = False
    on_trial: bool = False
    distrusted: bool = False  # a stray tensor turned up after the trial
    copied_calls: int = 0  # those whose moved inputs were linked to the originals
    shares_inputs: bool = False  # such a link proved necessary
    offloads_below: bool = False  # its forward can meet a placeholder
    fused_below: bool = False  # it holds a layer that a watch would take off its fused path
    keeps_inputs: bool = False  # it stores a moved input, in an attribute or a cache
    mixes_in_generate: bool = False  # a learnt prompt, or a layer's cache, may lie on another device
    notice: tuple[str, str] | None = None  # a repair's topic and text, held back until the module is called

    # The rest points at live objects, and a copy starts without it.
    anchor: "Anchor | None" = field(default=None, init=False)
    layout: "Layout | None" = field(default=None, init=False)
    routine_hook: Any = field(default=None, init=False)  # its hook, while that has only inputs to move
    users: int = field(default=0, init=False)  # calls that need the offloaded weights now
    loading: Any = field(default_factory=threading.RLock, init=False)

    @property
    def name(self) -> str:
        return f"{self.model}.{self.path}" if self.path else self.model

    def _kept(self) -> tuple[Any, ...]:
        return tuple(getattr(self, entry.name) for entry in fields(self) if entry.init)

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, self._kept()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placement":
        twin = Placement(*self._kept())
        twin.said = copy.deepcopy(self.said, memo)
        return twin


def placement_of(module: nn.Module) -> Placement | None:
    return module.__dict__.get(ATTRIBUTE)


def ensure_placement(module: nn.Module) -> Placement:
    if ATTRIBUTE not in module.__dict__:
        module.__dict__[ATTRIBUTE] = Placement(model=type(module).__name__)
    return module.__dict__[ATTRIBUTE]  # type: ignore[no-any-return]
