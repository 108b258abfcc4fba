"""Where a call enters a module of a dispatched model, and the short path that nearly every call takes."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..messages import contain
from ..patching.active import in_force
from . import aliases, dynamo, entries, graph_breaks, private, trials, upstream, watch
from .layout import Layout, Survey
from .nested import Arguments, keywords_settled, settled
from .state import ATTRIBUTE, GUARD, Placement
from .visit import Visit, explain


class _Thread(threading.local):
    layout: Layout | None = None  # that of the outermost call, which checks it once for all the calls inside


_thread = _Thread()


def stands_aside() -> bool:
    return GUARD not in in_force or dynamo.is_watching()


@dynamo.only_inlined()
def hooked_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the forward that `add_hook_to_module` installs."""
    if is_dynamo_compiling():
        return _hooked_as_upstream(module, *args, **kwargs)
    # The outermost call has made the full test.
    if dynamo.evaluator() is None and (_thread.layout is not None or not stands_aside()):
        return _enter(module, module._hf_hook, module._old_forward, args, kwargs)  # type: ignore[arg-type]
    return watch.without(_hooked_as_upstream, module, *args, **kwargs)


@dynamo.only_inlined()
def entered(module: nn.Module, name: str, shadowed: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in front of a method that accelerate does not hook."""
    if is_dynamo_compiling():
        return _entered_as_upstream(module, name, shadowed, *args, **kwargs)
    if dynamo.evaluator() is None and not stands_aside():
        return _enter(module, None, entries.behind(module, name, shadowed), args, kwargs, name == "forward")
    return watch.without(_entered_as_upstream, module, name, shadowed, *args, **kwargs)


def _hooked_as_upstream(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The frame that dynamo compiles, so it has the graph breaks of upstream's and no others."""
    hook: Any = module._hf_hook
    if not (is_dynamo_compiling() or stands_aside()):  # it was compiled too often, and dynamo has stopped
        return _enter(module, hook, module._old_forward, args, kwargs)  # type: ignore[arg-type]
    if graph_breaks.cannot_compile(module):
        return torch.compiler.disable(_enter)(module, hook, module._old_forward, args, kwargs)
    received = hook.pre_forward(module, *args, **kwargs)
    if hook.no_grad:
        with torch.no_grad():
            output = graph_breaks.call(_enter, module, module._old_forward, hook, (args, kwargs), received)
    else:
        output = graph_breaks.call(_enter, module, module._old_forward, hook, (args, kwargs), received)
    return hook.post_forward(module, output)


def _entered_as_upstream(
    module: nn.Module, name: str, shadowed: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    if not (is_dynamo_compiling() or stands_aside()):
        return _enter(module, None, entries.behind(module, name, shadowed), args, kwargs, name == "forward")
    if graph_breaks.cannot_compile(module):
        return torch.compiler.disable(entered)(module, name, shadowed, *args, **kwargs)
    if shadowed is None:
        return graph_breaks.call(_enter, module, getattr(type(module), name), None, None, ((module, *args), kwargs))
    return graph_breaks.call(_enter, module, shadowed, None, None, (args, kwargs))


def survey(module: nn.Module, dispatching: bool = False) -> Layout:
    return Survey(module, _take_over, dispatching).layout


def _take_over(module: nn.Module, spans: bool) -> None:
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return
    hooked = "_hf_hook" in module.__dict__
    for name in _computing_methods(type(module)):
        wanted = not hooked if name == "forward" else spans
        if wanted and not entries.leads_to(module.__dict__.get(name), entered):
            entries.install(module, name, entered)


_computing_methods: Callable[[type], list[str]] = functools.lru_cache(512)(entries.computing_methods)


def _enter(
    module: nn.Module,
    hook: Any,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_forward: bool = True,
) -> Any:
    # The caller's watch pauses, so a module that lies on one device runs at full speed.
    paused = (count := private.mode_count()) and private.mode_at(count - 1)
    if watched := type(paused) is watch.Watch:
        private.pop_mode()
    outer = layout = _thread.layout
    linked = aliases.thread.links
    try:
        if linked:
            if outer is None and not watched:
                aliases.end_call()
            aliases.synchronize()
        state = module.__dict__.get(ATTRIBUTE)
        if state is None:
            return Visit(module, Placement(), None).run(hook, method, args, kwargs, is_forward)
        if layout is None or id(module) not in layout.members or not (state.anchor is None or state.anchor.holds()):
            layout = _thread.layout = _checked_layout(module, state, (args, kwargs) if outer is None else None)
        # Nearly every call is of this kind: nothing to load, to move or to watch.
        if (
            hook is not None
            and state.routine_hook is hook
            and layout is not None
            and not (linked and aliases.need_watching((args, kwargs)))
            and not state.needed_repair
            and state.training == module.training
            and not (hook.io_same_device or hook.no_grad or hook.offload or hook.execution_device is None)
            and settled(args, device := upstream.resolve(hook.execution_device))
            and (not kwargs or keywords_settled(kwargs, device, upstream.skipped_keys(hook)))
        ):
            try:
                return method(*args, **kwargs)
            except RuntimeError as error:
                explain(error, state, layout, (args, kwargs))
                raise
        return Visit(module, state, layout).run(hook, method, args, kwargs, is_forward)
    finally:
        if linked:
            aliases.synchronize()
        if layout is not outer:
            _thread.layout = outer
        if watched:
            private.push_mode(paused)


def _checked_layout(module: nn.Module, state: Placement, from_script: Arguments | None) -> Layout | None:
    try:
        layout = state.layout if state.layout is not None and state.layout.is_current() else survey(module)
        if from_script is not None:
            trials.note_call(layout, *from_script)
        return layout
    except Exception as error:
        contain(error, "the survey of a split model")
        return None
