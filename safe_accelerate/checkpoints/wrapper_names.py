"""Finds weights that are lost because their names carry a wrapper's prefix, such as `module.` or `_orig_mod.`.

A lenient load skips such weights without an error. A script may try again with other names, so the finding waits until
training begins or the script ends, and is reported only if the weights are still as the load left them.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from ..compat import names
from ..patching.call import Call
from ..patching.table import A_LOAD_HAS_SKIPPED_WEIGHTS
from ..report.schema import Report
from ..runtime import events, stacks, state
from ..runtime.user_code import Line, as_place
from ..shutdown import findings
from ..tensors import weights

_MOST_LOADS, _TENSORS_SAMPLED, _VALUES_SAMPLED = 8, 4, 32
_AT_A_SAVE = "Save the names without the wrappers, from accelerator.unwrap_model(model, keep_torch_compile=False)"
_AT_A_LOAD = (
    f"DDP adds `module.` to each name, torch.compile adds `{names.COMPILED}`, and strict=False skips other names.\n"
    "Load into the model before it is wrapped or compiled, and remove both from the file's names: "
    f'{{name.replace("{names.COMPILED}", "").removeprefix("module."): value for name, value in weights.items()}}.'
)


class _Skipped(NamedTuple):
    """One load that has skipped weights."""

    model: "ref[nn.Module]"
    values: dict[str, list[float] | None]  # a sample of the skipped parameters after the load, by name
    summary: str
    site: tuple[Line, ...]


class _Loads(list[_Skipped]):
    """The loads that have yet to be judged."""


def _sample(tensor: object) -> list[float] | None:
    """Returns the tensor's first values, rounded so that a cast to bfloat16 does not change them."""
    values = weights.first_values(tensor, _VALUES_SAMPLED) if isinstance(tensor, Tensor) else None
    return None if values is None or not values.is_floating_point() else values.to(torch.bfloat16).tolist()


def load_state_dict(call: Call) -> Any:
    """Guards `Module.load_state_dict`, and records the weights that it has skipped only because of a prefix."""
    result, model = call(), call.args[0]
    if not (result.missing_keys and result.unexpected_keys) or state.current.is_capturing:
        return result
    in_the_file = {names.without_wrappers(name): name for name in result.unexpected_keys}
    skipped = {name: it for name in result.missing_keys if (it := in_the_file.get(names.without_wrappers(name)))}
    parameters, given = dict(model.named_parameters()) if skipped else {}, call.argument("state_dict")
    readable = [name for name in skipped if name in parameters and not nn.parameter.is_lazy(parameters[name])]
    largest = sorted(readable, key=lambda name: -parameters[name].numel())[:_TENSORS_SAMPLED]
    values = {name: _sample(parameters[name]) for name in largest}
    if any(each and each != _sample(given[skipped[name]]) for name, each in values.items()):
        first, loads = next(iter(skipped)), state.current[_Loads]
        summary = (
            f"load_state_dict has skipped {len(skipped):,} of the {len(given):,} tensors that it was given, because of "
            f"a wrapper's prefix: it was given {skipped[first]}, and the model has {first}"
        )
        loads[:] = [*loads[1 - _MOST_LOADS :], _Skipped(ref(model), values, summary, stacks.call_site(1))]
        events.switch(A_LOAD_HAS_SKIPPED_WEIGHTS, True)
    return result


def judge(*_event_arguments: object) -> None:
    """Handles BEFORE_BACKWARD, LEAVE and SHUT_DOWN by warning of each load whose skipped weights have not changed."""
    events.switch(A_LOAD_HAS_SKIPPED_WEIGHTS, False)
    loads = state.current[_Loads]
    while loads and state.current.stop.report is None:
        load = loads.pop()
        model = load.model()
        now = (
            {names.without_wrappers(name): each for name, each in model.named_parameters()} if model is not None else {}
        )
        if all(_sample(now.get(names.without_wrappers(name))) == each for name, each in load.values.items()):
            _warn(load.summary, _AT_A_LOAD, "loaded the weights", load.site)


def on_save(call: Call) -> None:
    """Handles SAVE by warning if `save_pretrained` is about to write names that `from_pretrained` will skip."""
    if call.hook.original.__name__ != "save_pretrained" or not isinstance(model := call.args[0], nn.Module):
        return
    given, own = call.argument("state_dict"), [name for name, _ in model.named_parameters()]
    if not isinstance(given, Mapping) and hasattr(model, "peft_config"):
        return  # PEFT chooses and renames what it saves.
    if wrapped := _wrapped_names(given if isinstance(given, Mapping) else own, own):
        summary = (
            f"save_pretrained writes {len(wrapped):,} tensors under a wrapper's names, such as {wrapped[0]}, and "
            "from_pretrained will skip them"
        )
        advice = f"{_AT_A_SAVE}.\nFor a part that is compiled by itself, use part.compile(), which changes no name."
        _warn(summary, advice, "saved the weights", stacks.call_site(1))


def _wrapped_names(saved: Iterable[str], own: list[str]) -> list[str]:
    """Returns the saved names that hold torch.compile's prefix, or DDP's where the model has no such name itself."""
    known, plain = set(own), set(map(names.without_wrappers, own))
    suspect = (name for name in saved if names.COMPILED in name or name not in known)
    return [name for name in suspect if name not in plain and names.without_wrappers(name) in plain]


def _warn(summary: str, advice: str, doing: str, site: tuple[Line, ...]) -> None:
    row = stacks.own_row(doing, as_place(site[0]) if site else None)
    findings.warn_once(Report.of("checkpoint_fault", summary, advice, [row]), f"names {stacks.site_name(site)}")
