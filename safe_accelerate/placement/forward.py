"""One call of a module in a dispatched model."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import settings
from ..messages import log_bug
from ..patching.active import in_force
from . import entries, findings, peers, private, upstream, watch
from .layout import Layout, Survey
from .nested import Move, keywords_settled, settled, tensors_in
from .offload import Loaded, Reader
from .operands import first_line, is_mismatch
from .state import ATTRIBUTE, TRIAL_CALLS, Placement

GUARD = "device_map"
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Thread(threading.local):
    layout: Layout | None = None  # that of the outermost call, which checks it once for all the calls inside


_thread = _Thread()


def stands_aside() -> bool:
    return GUARD not in in_force or private.compiler_is_watching()


def hooked_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the forward that `add_hook_to_module` installs."""
    hook: Any = module._hf_hook
    forward: Any = module._old_forward
    # The outermost call has made the full test.
    if not (is_dynamo_compiling() or (stands_aside() if _thread.layout is None else private.frame_evaluator())):
        return _enter(module, hook, forward, args, kwargs)
    if _cannot_compile(module):
        return torch.compiler.disable(_enter)(module, hook, forward, args, kwargs)
    args, kwargs = hook.pre_forward(module, *args, **kwargs)
    if hook.no_grad:
        with torch.no_grad():
            output = forward(*args, **kwargs)
    else:
        output = forward(*args, **kwargs)
    return hook.post_forward(module, output)


def entered(module: nn.Module, name: str, shadowed: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in front of a method that accelerate does not hook."""
    if not (is_dynamo_compiling() or stands_aside()):
        return _enter(module, None, entries.behind(module, name, shadowed), args, kwargs, name == "forward")
    if _cannot_compile(module):
        return torch.compiler.disable(entered)(module, name, shadowed, *args, **kwargs)
    if shadowed is None:
        return getattr(type(module), name)(module, *args, **kwargs)
    return shadowed(*args, **kwargs)


def _cannot_compile(module: nn.Module) -> bool:
    """A repair starts from a failed operation, which a trace cannot express."""
    state = getattr(module, ATTRIBUTE, None)
    return state is not None and state.needed_repair and GUARD in in_force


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
    paused = private.top_mode()
    if type(paused) is watch.Watch:
        private.pop_mode()
    outer = layout = _thread.layout
    try:
        state = module.__dict__.get(ATTRIBUTE)
        if state is None:
            return _Visit(module, Placement(), None).run(hook, method, args, kwargs, is_forward)
        if layout is None or id(module) not in layout.members or not (state.anchor is None or state.anchor.holds()):
            layout = _thread.layout = _checked_layout(module, state)
        # Nearly every call is of this kind: nothing to load, to move or to watch.
        if (
            hook is not None
            and state.routine_hook is hook
            and not state.needed_repair
            and state.training == module.training
            and not (hook.io_same_device or hook.no_grad or hook.offload or hook.execution_device is None)
            and settled(args, device := upstream.resolve(hook.execution_device))
            and (not kwargs or keywords_settled(kwargs, device, upstream.skipped_keys(hook)))
        ):
            try:
                return method(*args, **kwargs)
            except RuntimeError as error:
                _explain(error, state, (args, kwargs))
                raise
        return _Visit(module, state, layout).run(hook, method, args, kwargs, is_forward)
    finally:
        if layout is not outer:
            _thread.layout = outer
        if type(paused) is watch.Watch:
            private.push_mode(paused)


def _explain(error: RuntimeError, state: Placement, arguments: _Arguments) -> None:
    if not is_mismatch(error):
        return
    # A script that catches the error gets a watch, and so a repair, on its next try.
    state.on_trial, state.trial_calls, state.routine_hook = True, TRIAL_CALLS, None
    devices = {*(state.devices or ()), *(tensor.device for tensor in tensors_in(arguments))}
    if devices and not (settings.current.observe and state.said):
        summary = f"{state.name} failed with tensors on {findings.name_devices(devices)}: {first_line(error)}"
        findings.refuse(state, summary, findings.keep_together(state, devices), devices)


def _checked_layout(module: nn.Module, state: Placement) -> Layout | None:
    try:
        return state.layout if state.layout is not None and state.layout.is_current() else survey(module)
    except Exception:
        log_bug("the survey of a split model")
        return None


class _Visit:
    """Does what accelerate's hooks would, and keeps on the stack what they keep on the hook, where threads share it."""

    __slots__ = ("layout", "loaded", "module", "moves", "state")

    def __init__(self, module: nn.Module, state: Placement, layout: Layout | None) -> None:
        self.module = module
        self.state = state
        self.layout = layout
        self.moves: tuple[Move, ...] = ()
        self.loaded: Loaded | None = None

    def run(
        self, hook: Any, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_forward: bool
    ) -> Any:
        repairs = self.layout is not None and not settings.current.observe
        try:
            if hook is None:
                if is_forward and repairs and self.state.receives_on is not None:
                    args, kwargs = self._receive(self.state.receives_on, args, kwargs)
                return self._compute(method, args, kwargs, is_forward)
            if hook.no_grad:
                method = torch.no_grad()(method)
            if repairs and upstream.aligns(hook):
                origin = upstream.first_device((args, kwargs)) if hook.io_same_device else None
                args, kwargs = self._before(hook, args, kwargs)
                return self._after(hook, self._compute(method, args, kwargs, is_forward), origin)
            return self._run_chain(upstream.unchain(hook), repairs, method, args, kwargs)
        finally:
            self._unload()

    def _run_chain(
        self, hooks: list[Any], repairs: bool, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        origins = {}
        for hook in hooks:
            if repairs and upstream.aligns(hook):
                origins[id(hook)] = upstream.first_device((args, kwargs)) if hook.io_same_device else None
                args, kwargs = self._before(hook, args, kwargs)
            else:
                args, kwargs = hook.pre_forward(self.module, *args, **kwargs)
        output = self._compute(method, args, kwargs, True)
        for hook in hooks:
            if id(hook) in origins:
                output = self._after(hook, output, origins[id(hook)])
            else:
                output = hook.post_forward(self.module, output)
        return output

    def _before(self, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        if hook.offload and self.loaded is None:
            assert self.layout is not None
            self.loaded = Loaded(self.module, self.state, hook, self.layout.slots_by_hook.get(id(hook), ()))
        if hook.execution_device is None:
            return args, kwargs
        device = upstream.resolve(hook.execution_device)
        if settled(args, device) and (not kwargs or keywords_settled(kwargs, device, upstream.skipped_keys(hook))):
            return args, kwargs
        return self._move(device, args, kwargs, upstream.skipped_keys(hook))

    def _after(self, hook: Any, output: Any, origin: torch.device | None) -> Any:
        if hook.offload:
            self._unload()
        if origin is None or settled((output,), origin):
            return output
        return Move(origin, self._loader(), records=False).value(output, upstream.skipped_keys(hook))

    def _unload(self) -> None:
        if self.loaded is not None:
            loaded, self.loaded = self.loaded, None
            loaded.release()

    def _receive(self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        origin = upstream.first_device((args, kwargs))
        if origin is not None and origin != device:
            text = f"{self.state.name} was added after dispatch and is on {device}; its inputs are now moved there"
            findings.repaired(self.state, "added module", text)
        return self._move(device, args, kwargs, self.state.skip_keys)

    def _move(
        self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any], skip_keys: tuple[str, ...]
    ) -> _Arguments:
        move = Move(device, self._loader())
        self.moves += (move,)
        return move.arguments(args, kwargs, skip_keys)

    def _loader(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        return Reader(self.state, self.layout.slots, False).load if self.layout and self.layout.slots else None

    def _compute(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_forward: bool
    ) -> Any:
        state, layout = self.state, self.layout
        try:
            if layout is not None and self._needs_watch(is_forward):
                with watch.Watch(state, layout.slots):
                    output = method(*args, **kwargs)
            else:
                output = method(*args, **kwargs)
        except RuntimeError as error:
            if layout is not None:
                _explain(error, state, (args, kwargs))
            raise
        for move in reversed(self.moves):
            for tensor in move.write_back():
                devices = {tensor.device, *(state.devices or ())}
                summary = f"{state.name} changed a copy of an input from {tensor.device}, and the input cannot follow."
                advice = "Give it the device of the module before it in the device_map, or do not write to the input."
                findings.warn(state, "lost input write", summary, advice, devices)
        return output

    def _needs_watch(self, is_forward: bool) -> bool:
        state, module = self.state, self.module
        if state.spans or state.needed_repair or not is_forward:
            return True
        if state.training != module.training:
            state.training, state.trial_calls, state.routine_hook = module.training, TRIAL_CALLS, None
        if state.on_trial and state.trial_calls > 0:
            state.trial_calls -= 1
            return True
        if state.on_trial and any(device in (state.devices or ()) for device, _ in tuple(peers.corrupt)):
            return True
        if self.moves and any(move.left_behind for move in self.moves):
            return True
        hook = module.__dict__.get("_hf_hook")
        if upstream.aligns(hook):
            state.routine_hook = hook
        return False
