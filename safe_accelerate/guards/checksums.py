"""Checksums of parameters, taken without waiting for their GPU."""

from collections import defaultdict, deque

import torch

_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_in_flight: deque["Checksums"] = deque()  # freeing pinned memory calls CUDA, which the watchdog must not do


class Checksums:
    """Sums of the bits as wrapping integers: exact, the same in any order of addition, and with no copy."""

    def __init__(self, parameters: dict[str, torch.Tensor]) -> None:
        self._names, self._is_read = list(parameters), False
        self._parts: list[tuple[list[str], torch.Tensor]] = []
        while _in_flight and _in_flight[0]._is_read:
            _in_flight.popleft()._parts.clear()
        alike: defaultdict[tuple[torch.device, torch.dtype], dict[str, torch.Tensor]] = defaultdict(dict)
        for name, parameter in parameters.items():
            values = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
            integer = _SAME_WIDTH_INTEGER[values.element_size()]
            alike[values.device, integer][name] = values.view(integer).sum(dtype=integer)
        self._parts += [(list(sums), _to_host(torch.stack(list(sums.values())))) for sums in alike.values()]
        _in_flight.append(self)

    def read(self) -> list[tuple[str, int]] | None:
        """None until they have arrived. It looks at host memory alone, so any thread may ask."""
        if not all(on_host.tolist()[-1] for _, on_host in self._parts):
            return None
        sums = {
            name: each for names, on_host in self._parts for name, each in zip(names, on_host.tolist(), strict=False)
        }
        self._is_read = True
        return [(name, sums[name]) for name in self._names]


def _to_host(sums: torch.Tensor) -> torch.Tensor:
    """The last element turns to 1 once the others have arrived, since a stream makes its copies in order."""
    on_host = torch.zeros(len(sums) + 1, dtype=sums.dtype, device="cpu", pin_memory=sums.is_cuda)
    on_host[:-1].copy_(sums, non_blocking=sums.is_cuda)
    on_host[-1:].copy_(sums.new_ones(1), non_blocking=sums.is_cuda)
    return on_host
