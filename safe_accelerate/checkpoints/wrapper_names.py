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

_MOST_LOADS, _CANDIDATES, _TENSORS_SAMPLED, _VALUES_SAMPLED = 8, 8, 4, 32
_AT_A_SAVE = "Save the names without the wrappers, from accelerator.unwrap_model(model, keep_torch_compile=False)"
_AT_A_LOAD = (
    f"DDP adds `module.` to each name, torch.compile adds `{names.COMPILED}`, and strict=False skips other names.\n"
    "Load into the model before it is wrapped or compiled, and remove those two prefixes from the file's names: "
    f'{{name.replace("{names.COMPILED}", "").removeprefix("module."): value for name, value in weights.items()}}.'
)


class _Skipped(NamedTuple):
    """One load that has skipped weights."""

    model: "ref[nn.Module]"
    # A few small parameters among the skipped ones, by name, each with its first values after the load.
    samples: dict[str, tuple[Tensor, Tensor]]
    summary: str
    site: tuple[Line, ...]


class _Loads(list[_Skipped]):
    """The loads that have yet to be judged."""


def _sample(tensor: object) -> Tensor | None:
    """Returns a copy of the tensor's first values. It waits for the GPU."""
    values = weights.first_values(tensor, _VALUES_SAMPLED) if isinstance(tensor, Tensor) else None
    return None if values is None or not values.is_floating_point() else values.to("cpu", torch.float32, copy=True)


def _are_alike(first: Tensor, second: Tensor | None) -> bool:
    """Returns whether two samples are equal, apart from what a cast to half precision changes."""
    return second is not None and first.shape == second.shape and torch.allclose(first, second, rtol=0.01, atol=1e-7)


def load_state_dict(call: Call) -> Any:
    """Guards `Module.load_state_dict`, and records the weights that it has skipped only because of a prefix."""
    result, model, loads = call(), call.args[0], state.current[_Loads]
    has_skipped = bool(result.missing_keys and result.unexpected_keys)
    if not (has_skipped or loads) or state.current.is_capturing:
        return result
    given = {names.without_wrappers(str(name)): (name, value) for name, value in call.argument("state_dict").items()}
    loaded = given.keys() - set(map(names.without_wrappers, result.missing_keys))
    loads[:] = [each for each in loads if loaded.isdisjoint(each.samples)][1 - _MOST_LOADS :]  # This is a second try.
    skipped = [name for name in result.missing_keys if names.without_wrappers(name) in given] if has_skipped else []
    if skipped and (samples := _differing(model, set(skipped), {name: value for name, (_, value) in given.items()})):
        summary = (
            f"load_state_dict has skipped {len(skipped):,} of the {len(given):,} tensors that it was given, because of "
            f"a wrapper's prefix: it was given {given[names.without_wrappers(skipped[0])][0]}, and the model has "
            f"{skipped[0]}"
        )
        loads.append(_Skipped(ref(model), samples, summary, stacks.call_site(1)))
    events.switch(A_LOAD_HAS_SKIPPED_WEIGHTS, bool(loads))
    return result


def _differing(model: nn.Module, skipped: set[str], given: dict[str, Any]) -> dict[str, tuple[Tensor, Tensor]]:
    """Samples the smallest skipped parameters that differ from the file's, out of the model's first and last ones."""
    named = [(names.without_wrappers(name), each) for name, each in model.named_parameters() if name in skipped]
    candidates = [pair for pair in named[:_CANDIDATES] + named[-_CANDIDATES:] if not nn.parameter.is_lazy(pair[1])]
    found = {}
    for name, parameter in sorted(candidates, key=lambda pair: pair[1].numel()):
        if (values := _sample(parameter)) is not None and not _are_alike(values, _sample(given[name])):
            found[name] = parameter, values
    return dict(list(found.items())[:_TENSORS_SAMPLED])


def on_before_backward(_accelerator: Any, _loss: Any) -> None:
    """Handles BEFORE_BACKWARD by judging the loads. A model that is gone by now is not the one being trained."""
    loads = state.current[_Loads]
    loads[:] = [each for each in loads if each.model() is not None]
    judge()


def judge(*_event_arguments: object) -> None:
    """Handles LEAVE and SHUT_DOWN by warning of each load whose skipped weights have not changed since."""
    events.switch(A_LOAD_HAS_SKIPPED_WEIGHTS, False)
    loads = state.current[_Loads]
    while loads and state.current.stop.report is None:
        load = loads.pop()
        model = load.model()
        now = {names.without_wrappers(name): it for name, it in model.named_parameters()} if model is not None else {}
        # A parameter may have been replaced under its name, or kept under a new name, as by an adapter.
        if all(_are_alike(values, _sample(now.get(name, kept))) for name, (kept, values) in load.samples.items()):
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
