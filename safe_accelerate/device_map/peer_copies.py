"""Checks copies between two accelerators, which some machines silently corrupt, and reroutes them through the host."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..compat import torch_internals
from ..log import say
from ..patching.installer import active_guards
from ..shutdown import policy
from ..system import signals
from .messages import is_accelerator, name_devices
from .placement import GUARD

_PROBE_LENGTHS = (3, 2**18)  # small and large copies can take different routes
_CONVERSIONS = frozenset({Tensor.to, Tensor.cuda, Tensor.type_as})
COPIES = _CONVERSIONS | {Tensor.copy_, Tensor.__setitem__}


_Pair = tuple[torch.device, torch.device]
_probed: set[_Pair] = set()
_sound: set[_Pair] = set()
corrupt: set[_Pair] = set()  # holds both directions, since gradients travel back over the same link


class _Thread(threading.local):
    is_probing = False


_thread = _Thread()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor.to(device)`, after checking the link unless it is known to be sound.

    A check waits for the GPUs.
    """
    pair = tensor.device, device
    if pair in _sound:
        return tensor.to(device)
    moved: Tensor = convert(lambda source: source.to(device), tensor)
    return moved


def convert(conversion: Callable[[Tensor], Any], source: Tensor, keeps_values: bool = True) -> Any:
    """Applies a conversion, and applies it again if it showed the link to corrupt data.

    Pass `keeps_values=False` if the result need not equal the source.
    """
    known, result = len(corrupt), conversion(source)
    if isinstance(result, Tensor):
        _must_avoid(source.device, result.device, (source, result) if keeps_values else None)
    return conversion(source) if len(corrupt) > known and policy.may_act() else result


def call_copy(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs one of `COPIES`, and checks the link that it uses."""
    if function in _CONVERSIONS:
        return convert(lambda source: function(source, *args[1:], **kwargs), args[0])
    position = 1 if function is Tensor.copy_ else 2
    if position < len(args) and isinstance(source := args[position], Tensor):
        _must_avoid(source.device, args[0].device)
    return function(*args, **kwargs)


@functools.cache
def _reroute_copies() -> torch.library.Library:
    """Sends copies over corrupt links through the host. The cache keeps the registration alive."""

    def through_host(target: Tensor, source: Tensor) -> Tensor:
        # Check every link, because if one is corrupt, others that the model itself never uses may be too.
        avoids = GUARD in active_guards and not _thread.is_probing and _must_avoid(source.device, target.device)
        return source.cpu() if avoids else source

    return torch_internals.intercept_copies(through_host)


def any_corrupt(sources: Iterable[torch.device], targets: Iterable[torch.device]) -> bool:
    """Checks every link from `sources` to `targets`, and returns whether any copy must go through the host."""
    verdicts = [_must_avoid(source, target) for source, target in itertools.product(sources, targets)]
    return any(verdicts)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _must_avoid(source: torch.device, target: torch.device, copied: tuple[Tensor, Tensor] | None = None) -> bool:
    pair = source, target
    if pair in _sound:
        return False
    if source == target or not (is_accelerator(source) and is_accelerator(target)):
        _sound.add(pair)  # The copy crosses no link between accelerators, so `send` need not check again.
        return False
    if pair not in corrupt and not is_capturing(source):
        try:
            _thread.is_probing = True
            _verify(pair, copied)
        except RuntimeError as error:
            signals.reraise_from_handler(error)
            return False  # The check itself failed, as when out of memory, so the next copy is checked instead.
        finally:
            _thread.is_probing = False
    return pair in corrupt and policy.may_act()


def _verify(pair: _Pair, copied: tuple[Tensor, Tensor] | None) -> None:
    """Checks a link with a test pattern and a real copy.

    The real copy alone may be all zeros, which is also what a dead link delivers.
    """
    intact = pair in _probed or (_carries_pattern(*pair) and _carries_pattern(*pair[::-1]))
    _probed.update((pair, pair[::-1]))
    if intact and copied is not None and copied[0].dtype == copied[1].dtype and copied[0].numel():
        intact = torch.equal(host_bytes(copied[0]), host_bytes(copied[1]))
        if intact:
            _sound.add(pair)
    if not intact:
        _sound.discard(pair[::-1])
        corrupt.update((pair, pair[::-1]))
        if policy.may_act():
            _reroute_copies()
        _announce(pair)


def _carries_pattern(source: torch.device, target: torch.device) -> bool:
    for length in _PROBE_LENGTHS:
        # The pattern differs by direction, so that a stale buffer from the last probe cannot pass for a good copy.
        start = 1 + 2**20 * (source.index or 0) + 2**10 * (target.index or 0)
        pattern = torch.arange(start, start + length, dtype=torch.float32, device="cpu")
        if not torch.equal(pattern.to(source).to(target).cpu(), pattern):
            return False
    return True


def host_bytes(tensor: Tensor) -> Tensor:
    """Returns the tensor's bytes on the host. Comparing bytes works even for NaN, which is not equal to itself."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _announce(pair: _Pair) -> None:
    action = "OBSERVE leaves them as they are" if not policy.may_act() else "they now go through the host"
    say(f"direct copies between {name_devices(pair)} corrupt data; {action}. Check the IOMMU and PCIe ACS settings.")
