"""Explains DDP's errors about gradients that never came or came twice, with names and with this script's own switch."""

import itertools
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.nn.parallel import DistributedDataParallel

from ..compat import autograd_graph, ddp, huggingface
from ..report.causes import Cause
from ..runtime import state
from ..system import interpreter
from . import holdings, kept_graphs

_MOST_NAMES, _MOST_NODES = 6, 100_000


class _Names(WeakKeyDictionary[Any, list[str]]):
    """Each DDP model's parameter names by DDP's index, from its construction. Freezing one later changes no index."""


class _Switches(NamedTuple):
    """Says how this script sets the options of a DDP model."""

    model: DistributedDataParallel
    trainers_arguments: Any  # None unless Trainer has made the wrapper
    is_prepared: bool

    @classmethod
    def of(cls, model: DistributedDataParallel, frames: list[FrameType]) -> "_Switches":
        is_prepared = any(ddp.wrapper_of(huggingface.unwrapped(each), [model]) for each in holdings.prepared("models"))
        trainers = (it.f_locals.get("self") for it in frames if it.f_globals.get("__name__") == "transformers.trainer")
        return cls(model, getattr(next(trainers, None), "args", None) if is_prepared else None, is_prepared)

    def set(self, **options: bool) -> str:
        """Returns the instruction that sets these arguments of DDP."""
        prefix = "ddp_" if self.trainers_arguments else ""
        given = ", ".join(f"{prefix}{name}={value}" for name, value in options.items())
        if self.trainers_arguments:
            return f"pass `{given}` to TrainingArguments"
        if self.is_prepared:
            return f"pass `kwargs_handlers=[DistributedDataParallelKwargs({given})]` to Accelerator"
        return f"pass `{given}` to DistributedDataParallel"

    @property
    def has_static_graph(self) -> bool:
        return not self.trainers_arguments or hasattr(self.trainers_arguments, "ddp_static_graph")

    @property
    def not_reentrant(self) -> str:
        """The instruction that turns reentrant checkpointing into the other kind."""
        if not autograd_graph.reentrant_switch_of(self.model):
            return "pass `use_reentrant=False` to `torch.utils.checkpoint.checkpoint`"
        # Newer releases of transformers say "activation" where older ones say "gradient".
        is_new = any(hasattr(type(each), "activation_checkpointing_enable") for each in self.model.modules())
        name = f"{'activation' if is_new else 'gradient'}_checkpointing"
        target = "TrainingArguments" if getattr(self.trainers_arguments, name, False) else f"`{name}_enable`"
        return f'pass `{name}_kwargs={{"use_reentrant": False}}` to {target}'

    @property
    def before_wrapping(self) -> str:
        if self.trainers_arguments:
            return "before `train()`"
        return "before `prepare`" if self.is_prepared else "before the model is wrapped"


def on_ddp(_job: object, model: DistributedDataParallel) -> None:
    state.current[_Names][model] = list(ddp.reduced_by_name(model))


def explain(error: BaseException, cause: Cause) -> Cause | None:
    """Returns `cause` with the parameters' names and the remedy, or None if the error is of another kind."""
    if not isinstance(error, RuntimeError) or not (fault := ddp.fault_in(str(error))):
        return None
    frames = kept_graphs.frames_of(error)
    # A job's only rank has no list of its DDP models.
    models = list(state.current.ddp_models) or interpreter.instances_of([DistributedDataParallel])
    if (model := ddp.raiser_of(str(error), frames, models)) is None:
        return None
    switches = _Switches.of(model, frames)
    if fault.kind == "changed":
        advice = (
            "`static_graph` is on, so every step has to use the same parameters as the first.\n"
            f"If they are meant to vary, {switches.set(static_graph=False, find_unused_parameters=True)}."
        )
        return cause._replace(what="used other parameters than in the first step", detail="", advice=advice)
    known = state.current[_Names].get(model) or list(ddp.reduced_by_name(model))
    if len(known) != ddp.count_reduced(model) or not fault.indices or max(fault.indices) >= len(known):
        return None
    names = [known[index] for index in fault.indices]
    shown = [ddp.WRAPPER_PREFIX.sub("", each) for each in names[:_MOST_NAMES]]
    more = "more" if fault.is_cut_off else f"{len(names) - len(shown):,} more"
    listed = ", ".join(shown) + (f" and {more}" if len(names) > len(shown) else "")
    listed += f" in {type(huggingface.unwrapped(model)[-1]).__name__}" if len(models) > 1 else ""
    if fault.kind == "twice":
        advice, note = _for_a_second_gradient(switches, frames), f"two gradients: {shown[0]}"
        return cause._replace(what="gave DDP a gradient twice", detail=listed, advice=advice, note=note)
    advice, note = _for_missing_gradients(switches, frames, names), f"no gradient: {', '.join(shown)}"
    detail = f"the previous backward pass gave none to {listed}"
    return cause._replace(what="left DDP waiting for gradients", detail=detail, advice=advice, note=note)


def _is_reentrant(model: DistributedDataParallel, frames: list[FrameType]) -> bool:
    """Returns whether the model's own switch, or a graph that the script still holds, shows reentrant checkpointing."""
    tensors = [each for _, found in kept_graphs.variables(frames) for each in found]
    nodes = itertools.islice(autograd_graph.nodes_behind(tensors, set()), _MOST_NODES)
    return autograd_graph.reentrant_switch_of(model) or any(map(autograd_graph.is_reentrant_checkpoint, nodes))


def _for_missing_gradients(switches: _Switches, frames: list[FrameType], names: list[str]) -> str:
    model = switches.model
    parameters = dict(model.module.named_parameters(remove_duplicate=False))
    find_unused = switches.set(find_unused_parameters=True)
    if all(name in parameters and not parameters[name].requires_grad for name in names):
        return (
            "They were frozen after DDP had wrapped the model, so DDP still waits for them.\n"
            f"Freeze them {switches.before_wrapping}, or {find_unused}."
        )
    if autograd_graph.has_checkpointed_without_gradients():
        return (
            "torch has warned that no input of a reentrant checkpoint needs a gradient. Nothing inside it gets one "
            f"then, and `find_unused_parameters` would only hide that.\nTo train them, {switches.not_reentrant}."
        )
    if model.find_unused_parameters:
        return (
            "`find_unused_parameters` is on already, but DDP takes as used all that leads to an output of `forward`. "
            "These parameters lead to an output that the loss does not use.\n"
            "Return that output detached, or add `0 * output.sum()` to the loss."
        )
    if _is_reentrant(model, frames):  # With the search for unused parameters, DDP would get their gradients twice.
        find_unused += f", and also {switches.not_reentrant}"
    return (
        "DDP needs a gradient for each trainable parameter in every backward pass. If the loss should depend on these, "
        "look for a result that is dropped or detached.\n"
        f"If they are never used, freeze them with `requires_grad_(False)` {switches.before_wrapping}.\n"
        f"If only some steps use them, {find_unused}."
    )


def _for_a_second_gradient(switches: _Switches, frames: list[FrameType]) -> str:
    model = switches.model
    if any(map(autograd_graph.is_in_a_reentrant_checkpoint, frames)):
        why = "`find_unused_parameters` cannot see into it, and takes its parameters as unused"
        why = why if model.find_unused_parameters else "this parameter is used in more than one place"
        return (
            f"Reentrant checkpointing runs a backward pass of its own for each checkpoint, and {why}.\n"
            f"To avoid that, {switches.not_reentrant}."
        )
    if sum(map(autograd_graph.starts_a_backward_pass, frames)) > 1:
        static = switches.set(static_graph=True, find_unused_parameters=False)
        return "An autograd function runs a backward pass of its own, as reentrant checkpointing does." + (
            f"\nIf every step uses the same parameters, {static}." if switches.has_static_graph else ""
        )
    outside = (
        "`find_unused_parameters` is on, and takes a parameter as unused unless it leads to an output of `forward`. "
        "If the loss uses this one directly, compute that part inside `forward` and return it.\n"
    )
    return outside * bool(model.find_unused_parameters) + (
        "DDP takes one gradient for each parameter between two forward passes. If there are several backward passes, "
        "add up their losses and make one."
    )
