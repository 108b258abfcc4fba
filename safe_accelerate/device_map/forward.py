"""The entry points of calls into a dispatched model's modules, and the fast path that nearly every call takes."""

import threading
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..compat import accelerate_hooks, dynamo, torch_internals
from ..compat.accelerate_hooks import HOOK, OLD_FORWARD
from ..log import contain
from ..patching.installer import active_guards
from . import aliases, entry_points, graph_breaks, retry_mode
from .arguments import Args, Arguments, Kwargs, all_on, keywords_all_on
from .layout import LayoutScan, note_call
from .module_call import ModuleCall, explain
from .placement import ATTRIBUTE, GUARD, Layout, Placement


class _Thread(threading.local):
    layout: Layout | None = None  # set by the outermost call, which checks it once for all the calls inside


_thread = _Thread()


def is_inactive() -> bool:
    """Returns whether to leave a call to upstream, because the guard is off or torch is compiling."""
    return GUARD not in active_guards or dynamo.is_active()


@dynamo.only_inlined()
def hooked_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces the forward that `add_hook_to_module` installs.

    It runs on the caller's thread and returns the module's output. It raises SafeAccelerateError for a device fault
    that cannot be repaired.
    """
    if is_dynamo_compiling():
        return _hooked_as_upstream(module, *args, **kwargs)
    # If there is a layout, the outermost call has already checked `is_inactive`.
    if dynamo.evaluator() is None and (_thread.layout is not None or not is_inactive()):
        return _enter(module, getattr(module, HOOK), getattr(module, OLD_FORWARD), args, kwargs)
    return retry_mode.without(_hooked_as_upstream, module, *args, **kwargs)


@dynamo.only_inlined()
def entered(module: nn.Module, name: str, shadowed: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Intercepts a method that accelerate does not hook, in the same way as `hooked_forward`."""
    if is_dynamo_compiling():
        return _entered_as_upstream(module, name, shadowed, *args, **kwargs)
    if dynamo.evaluator() is None and not is_inactive():
        return _enter(module, None, entry_points.behind(module, name, shadowed), args, kwargs, name == "forward")
    return retry_mode.without(_entered_as_upstream, module, name, shadowed, *args, **kwargs)


def _hooked_as_upstream(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the hook as upstream does.

    dynamo compiles this frame, so it must have upstream's graph breaks and no others.
    """
    hook: Any = getattr(module, HOOK)
    # dynamo has reached its recompile limit, and runs this frame as plain Python.
    if not (is_dynamo_compiling() or is_inactive()):
        return _enter(module, hook, getattr(module, OLD_FORWARD), args, kwargs)
    if graph_breaks.cannot_compile(module):
        return torch.compiler.disable(_enter)(module, hook, getattr(module, OLD_FORWARD), args, kwargs)
    received = hook.pre_forward(module, *args, **kwargs)
    if hook.no_grad:
        with torch.no_grad():
            output = graph_breaks.call(_enter, module, getattr(module, OLD_FORWARD), hook, (args, kwargs), received)
    else:
        output = graph_breaks.call(_enter, module, getattr(module, OLD_FORWARD), hook, (args, kwargs), received)
    return hook.post_forward(module, output)


def _entered_as_upstream(
    module: nn.Module, name: str, shadowed: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    if not (is_dynamo_compiling() or is_inactive()):
        return _enter(module, None, entry_points.behind(module, name, shadowed), args, kwargs, name == "forward")
    if graph_breaks.cannot_compile(module):
        return torch.compiler.disable(entered)(module, name, shadowed, *args, **kwargs)
    if shadowed is None:
        return graph_breaks.call(_enter, module, getattr(type(module), name), None, None, ((module, *args), kwargs))
    return graph_breaks.call(_enter, module, shadowed, None, None, (args, kwargs))


def scan(module: nn.Module, dispatching: bool = False) -> Layout:
    """Updates the state, hooks and entry points of every module below `module`, and returns the new layout."""
    return LayoutScan(module, _install_entry_points, dispatching).layout


def _install_entry_points(module: nn.Module, spans: bool) -> None:
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return
    hooked = HOOK in module.__dict__
    for name in entry_points.computing_methods(cast(type, type(module))):
        wanted = not hooked if name == "forward" else spans
        if wanted and not entry_points.leads_to(module.__dict__.get(name), entered):
            entry_points.install(module, name, entered)


def _enter(
    module: nn.Module, hook: Any, method: Callable[..., Any], args: Args, kwargs: Kwargs, is_forward: bool = True
) -> Any:
    # The caller's retry mode is paused, so that a module on a single device runs at full speed.
    paused = (count := torch_internals.mode_count()) and torch_internals.mode_at(count - 1)
    if is_paused := type(paused) is retry_mode.RetryMode:
        torch_internals.pop_mode()
    outer = layout = _thread.layout
    linked = aliases.thread.links
    try:
        if linked:
            if outer is None and not is_paused:
                aliases.end_call()
            aliases.synchronize()
        state = module.__dict__.get(ATTRIBUTE)
        if state is None:
            return ModuleCall(module, Placement(), None).run(hook, method, args, kwargs, is_forward)
        if layout is None or id(module) not in layout.members or not (state.sample is None or state.sample.holds()):
            layout = _thread.layout = _checked_layout(module, state, (args, kwargs) if outer is None else None)
        # The fast path, which nearly every call takes: there is nothing to load, to move or to check.
        if (
            hook is not None
            and state.fast_path_hook is hook
            and layout is not None
            and not (linked and aliases.need_retry_mode((args, kwargs)))
            and not state.needed_repair
            and state.training == module.training
            and not (hook.io_same_device or hook.no_grad or hook.offload or hook.execution_device is None)
            and all_on(args, device := accelerate_hooks.resolve(hook.execution_device))
            and (not kwargs or keywords_all_on(kwargs, device, accelerate_hooks.skipped_keys(hook)))
        ):
            try:
                return method(*args, **kwargs)
            except RuntimeError as error:
                explain(error, state, layout, (args, kwargs))
                raise
        return ModuleCall(module, state, layout).run(hook, method, args, kwargs, is_forward)
    finally:
        if linked:
            aliases.synchronize()
        if layout is not outer:
            _thread.layout = outer
        if is_paused:
            torch_internals.push_mode(paused)


def _checked_layout(module: nn.Module, state: Placement, from_script: Arguments | None) -> Layout | None:
    try:
        layout = state.layout if state.layout is not None and state.layout.is_current() else scan(module)
        if from_script is not None:
            note_call(layout, *from_script)
        return layout
    except Exception as error:
        contain(error, "the scan of a split model")
        return None
