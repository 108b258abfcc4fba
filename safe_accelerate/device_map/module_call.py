"""One call of a module that has something to load, to move or to check."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat import accelerate_hooks
from ..compat.accelerate_hooks import HOOK, skipped_keys
from ..shutdown import policy
from ..tensors.nested import tensors_in
from . import aliases, messages, retry_mode, write_back
from .arguments import Args, Arguments, Kwargs, Loader, Move, all_on, keywords_all_on
from .layout import FUSED
from .offload import LoadedWeights, PlaceholderLoader
from .placement import TRIAL_CALLS, Layout, Placement, placement_of
from .retry_mode import first_line, is_mismatch


def explain(error: RuntimeError, state: Placement, layout: Layout, arguments: Arguments) -> None:
    """Reports a device error that was raised outside the retry mode, by raising SafeAccelerateError.

    It returns for any other error and under OBSERVE, and the caller then re-raises.
    """
    if not is_mismatch(error):
        return
    # A script that catches the error gets repairs from now on, also in the blocks that would have failed next.
    for member in filter(None, map(placement_of, layout.modules())):
        member.always_checked, member.fast_path_hook = member.on_trial or member is state, None
    devices = {*(state.devices or ()), *(tensor.device for tensor in tensors_in(arguments))}
    if devices and not (not policy.may_act() and state.reported):
        summary = f"{state.name} failed with tensors on {messages.name_devices(devices)}: {first_line(error)}"
        messages.refuse(state, summary, messages.keep_together(state, devices), devices)


class ModuleCall:
    """Does the work of accelerate's hooks for one call.

    Its state is kept per call, whereas accelerate keeps it on the hook, which threads share.
    """

    __slots__ = ("given", "layout", "loaded", "module", "moves", "state")

    def __init__(self, module: nn.Module, state: Placement, layout: Layout | None) -> None:
        self.module, self.state, self.layout = module, state, layout
        self.moves: tuple[Move, ...] = ()
        self.loaded: LoadedWeights | None = None

    def run(self, hook: Any, method: Callable[..., Any], args: Args, kwargs: Kwargs, is_forward: bool) -> Any:
        """Loads the weights, moves the inputs, calls `method` and returns its output.

        Weights are unloaded even on error.
        """
        repairs = self.layout is not None and policy.may_act()
        self.given = args, kwargs
        if notice := self.state.notice:
            self.state.notice = None
            messages.repaired(self.state, *notice)
        try:
            if hook is None:
                if is_forward and repairs and self.state.receives_on is not None:
                    args, kwargs = self._receive(self.state.receives_on, args, kwargs)
                return self._compute(method, args, kwargs, is_forward)
            if hook.no_grad:
                method = torch.no_grad()(method)
            if repairs and accelerate_hooks.is_align_hook(hook):
                origin = accelerate_hooks.first_device(args, kwargs) if hook.io_same_device else None
                args, kwargs = self._before(hook, args, kwargs)
                return self._after(hook, self._compute(method, args, kwargs, is_forward), origin)
            return self._run_chain(accelerate_hooks.unchain(hook), repairs, method, args, kwargs)
        finally:
            if self.loaded is not None:
                self._unload()

    def _run_chain(
        self, hooks: list[Any], repairs: bool, method: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        origins = {}
        for hook in hooks:
            if repairs and accelerate_hooks.is_align_hook(hook):
                origins[id(hook)] = accelerate_hooks.first_device(args, kwargs) if hook.io_same_device else None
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

    def _before(self, hook: Any, args: Args, kwargs: Kwargs) -> Arguments:
        if hook.offload and self.loaded is None:
            assert self.layout is not None
            self.loaded = LoadedWeights(self.module, self.state, hook, self.layout.slots_by_hook.get(id(hook), ()))
        if hook.execution_device is None:
            return args, kwargs
        device = accelerate_hooks.resolve(hook.execution_device)
        if all_on(args, device) and (not kwargs or keywords_all_on(kwargs, device, skipped_keys(hook))):
            return args, kwargs
        return self._move(device, args, kwargs, skipped_keys(hook))

    def _after(self, hook: Any, output: Any, origin: torch.device | None) -> Any:
        if hook.offload:
            self._unload()
        if origin is None or all_on((output,), origin):
            return output
        return write_back.OutputMove(self.state, origin, self._loader()).value(output, skipped_keys(hook))

    def _unload(self) -> None:
        if self.loaded is not None:
            loaded, self.loaded = self.loaded, None
            loaded.release()

    def _receive(self, device: torch.device, args: Args, kwargs: Kwargs) -> Arguments:
        origin = accelerate_hooks.first_device(args, kwargs)
        if origin is not None and origin != device:
            text = f"{self.state.name} was added after dispatch and is on {device}; its inputs are now moved there"
            messages.repaired(self.state, "added module", text)
        return self._move(device, args, kwargs, self.state.skip_keys)

    def _move(self, device: torch.device, args: Args, kwargs: Kwargs, skip_keys: tuple[str, ...]) -> Arguments:
        move = Move(device, self._loader())
        self.moves += (move,)
        try:
            return move.arguments(args, kwargs, skip_keys)
        except NotImplementedError:
            if self._loader() and any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
                messages.meta_input(self.state)
            raise

    def _loader(self) -> Loader:
        slots = self.layout and self.layout.slots
        return PlaceholderLoader(self.state, slots, False).load if slots else None

    def _compute(self, method: Callable[..., Any], args: Args, kwargs: Kwargs, is_forward: bool) -> Any:
        state, layout = self.state, self.layout
        if layout is None:
            return method(*args, **kwargs)
        on_trial = self.moves and state.copied_calls < TRIAL_CALLS
        links = write_back.link_inputs(state, self.moves) if on_trial or (self.moves and state.shares_inputs) else []
        try:
            if self._needs_retry_mode(is_forward) or (aliases.thread.links and self._meets_aliases((args, kwargs))):
                output = retry_mode.RetryMode(state, layout.slots).over(method, args, kwargs)
            else:
                output = method(*args, **kwargs)
        except RuntimeError as error:
            explain(error, state, layout, (args, kwargs))
            raise
        finally:
            if aliases.thread.links:
                aliases.synchronize()
                aliases.unlink(links)
        if links and on_trial and not state.keeps_inputs:
            state.keeps_inputs = write_back.are_kept(self.moves, self.module, self.given, output)
        for move in reversed(self.moves):
            output = write_back.after_call(state, move, links, (args, kwargs), output)
        return output

    def _meets_aliases(self, arguments: Arguments) -> bool:
        return not isinstance(self.module, FUSED) and aliases.need_retry_mode(arguments)

    def _needs_retry_mode(self, is_forward: bool) -> bool:
        state, module = self.state, self.module
        if state.spans or state.needed_repair or state.always_checked or not is_forward:
            return True
        if state.training != module.training:
            state.training, state.trial_calls, state.fast_path_hook = module.training, TRIAL_CALLS, None
        if state.on_trial and state.trial_calls > 0:
            state.trial_calls -= 1
            return True
        for move in self.moves:
            if move.left_behind:
                return True
        hook = module.__dict__.get(HOOK)
        if accelerate_hooks.is_align_hook(hook):
            state.fast_path_hook = hook
        return False
