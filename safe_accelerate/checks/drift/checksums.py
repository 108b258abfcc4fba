"""Checksums and samples of weights, made on their device."""

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from ...compat.torch_internals import SAME_WIDTH_INTEGER
from ...tensors.readback import Readback

_CHUNK = 2**20  # elements; the factors and one product take 8 MiB each
_MOST_ON_A_CPU, _MOST_ON_GPUS = 2**22, 2**28  # the most elements that one set of checksums reads
_SAMPLED_TENSORS, _SAMPLED_VALUES = 256, 2**16
_GOLDEN, _MIXER = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9


class Checksums:
    """A checksum of each tensor: each value's bits times a factor for its position, summed as wrapping integers.

    The sum is exact in any order of addition, and neither opposite changes nor a permutation cancel out. If there are
    too many values, evenly spaced values of each tensor are read.
    """

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._names, by_device = list(parameters), defaultdict[torch.device, list[tuple[str, Tensor]]](list)
        budget = _MOST_ON_A_CPU if any(each.is_cpu for each in parameters.values()) else _MOST_ON_GPUS
        most = budget if sum(each.numel() for each in parameters.values()) <= budget else budget // len(parameters)
        for name, parameter in parameters.items():
            by_device[parameter.device] += [(name, chunk) for chunk in _spaced(_bits(parameter), most).split(_CHUNK)]
        self._owners, sums = [name for chunks in by_device.values() for name, _ in chunks], []
        for device, chunks in by_device.items():
            factors = _factors(max(len(chunk) for _, chunk in chunks), device)
            sums.append(torch.stack([(chunk * factors[: len(chunk)]).sum() for _, chunk in chunks]))
        self._sums = Readback(sums)

    def read(self) -> list[tuple[str, int]] | None:
        """Returns (name, checksum) pairs, or None until they have reached the host. It never blocks."""
        if (sums := self._sums.read()) is None:
            return None
        found = dict.fromkeys(self._names, 0)
        for name, each in zip(self._owners, sums, strict=True):
            found[name] = (found[name] * _MIXER + each) % 2**64
        return list(found.items())


class Sample:
    """A copy of evenly spaced values of some tensors. It stays on their device, and its size is bounded."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        # Counting from the end always includes the last layer.
        names = list(parameters)[::-1][:: len(parameters) // _SAMPLED_TENSORS + 1][::-1]
        groups = defaultdict[tuple[torch.device, torch.dtype], dict[str, Tensor]](dict)
        for name in names:
            values = _spaced(_bits(parameters[name]), _SAMPLED_VALUES // len(names))
            groups[values.device, values.dtype][name] = values
        self._copies = [
            (torch.cat(list(group.values())), {name: each.numel() for name, each in group.items()})
            for group in groups.values()
        ]

    def by_name(self) -> Checksums:
        parts = [zip(sizes, values.split(list(sizes.values())), strict=True) for values, sizes in self._copies]
        return Checksums(dict(itertools.chain(*parts)))

    def as_a_whole(self) -> Checksums:
        return Checksums({str(number): values for number, (values, _) in enumerate(self._copies)})


def _spaced(values: Tensor, most: int) -> Tensor:
    """Returns about `most` evenly spaced values.

    The stride is odd, because an even stride often hits the same few columns of every row.
    """
    count = values.numel()
    return values if count <= most else values[:: (count // max(most, 1) + 1) | 1]


def _bits(parameter: Tensor) -> Tensor:
    """Returns a tensor's bits as flat integers, in memory order to avoid a copy.

    They are at most 32 bits wide, so that a flipped sign bit still changes the 64-bit sum.
    """
    values = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).contiguous()
    return values.view(-1).view(SAME_WIDTH_INTEGER[min(values.element_size(), 4)])


def _factors(count: int, device: torch.device) -> Tensor:
    """Returns `count` odd, pseudo-random factors, without using a random number generator."""
    factors = torch.arange(1, count + 1, dtype=torch.int64, device=device).mul_(_GOLDEN)
    factors.bitwise_xor_(factors >> 29).mul_(_MIXER)
    return factors.bitwise_xor_(factors >> 32).bitwise_or_(1)
