"""Checksums of weights, made on their device."""

from collections import defaultdict

import torch
from torch import Tensor

from ...compat.torch_internals import SAME_WIDTH_INTEGER
from ...runtime.readback import Readback

_CHUNK = 2**20  # elements; the factors and one product take 8 MiB each
_LARGE_ON_A_CPU, _SAMPLED = 2**22, 2**16  # elements; there a whole checksum takes longer than a save
_GOLDEN, _MIXER = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9


class Checksums:
    """Each value's bits times a factor of its position, summed as wrapping integers.

    That is exact in any order of addition, and neither opposite changes nor a permutation cancel.
    """

    def __init__(self, parameters: dict[str, Tensor], is_in_a_hurry: bool = False) -> None:
        """In a hurry it reads only the first values of each parameter, where a large model lies on the CPU."""
        on_cpu = [each for each in parameters.values() if each.is_cpu]
        is_sampled = is_in_a_hurry and sum(each.numel() for each in on_cpu) > _LARGE_ON_A_CPU
        most = max(_SAMPLED // len(on_cpu), 1) if is_sampled else None
        self._names, by_device = list(parameters), defaultdict[torch.device, list[tuple[str, Tensor]]](list)
        for name, parameter in parameters.items():
            by_device[parameter.device] += [
                (name, chunk) for chunk in _bits(parameter)[: most if parameter.is_cpu else None].split(_CHUNK)
            ]
        self._owners, sums = [name for chunks in by_device.values() for name, _ in chunks], []
        for device, chunks in by_device.items():
            factors = _factors(max(len(chunk) for _, chunk in chunks), device)
            sums.append(torch.stack([(chunk * factors[: len(chunk)]).sum() for _, chunk in chunks]))
        self._sums = Readback(sums)

    def read(self) -> list[tuple[str, int]] | None:
        """By name, or None until they have arrived."""
        if (sums := self._sums.read()) is None:
            return None
        found = dict.fromkeys(self._names, 0)
        for name, each in zip(self._owners, sums, strict=True):
            found[name] = (found[name] * _MIXER + each) % 2**64
        return list(found.items())


def _bits(parameter: Tensor) -> Tensor:
    """In the order of memory, so with no copy. They are narrower than the sum, in which a sign's flip must count."""
    values = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
    values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).reshape(-1)
    return values.view(SAME_WIDTH_INTEGER[min(values.element_size(), 4)])


def _factors(count: int, device: torch.device) -> Tensor:
    """Odd, and with no pattern. They draw on no generator."""
    factors = torch.arange(1, count + 1, dtype=torch.int64, device=device).mul_(_GOLDEN)
    factors.bitwise_xor_(factors >> 29).mul_(_MIXER)
    return factors.bitwise_xor_(factors >> 32).bitwise_or_(1)
