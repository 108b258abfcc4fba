"""Follows the GPU's progress, and finds a stream that a hung collective does not block.

It learns both from small copies into pinned memory. Asking an event or a stream would keep the GIL while it waits for
the driver's lock, which another thread may hold for as long as the collective hangs.
"""

import contextlib
from collections.abc import Iterator

import torch

from ..patching.temporary import replaced_here
from ..system.clock import wait_until
from ..tensors.readback import AsyncScalar

# CUDA maps streams onto 8 hardware queues, so an empty stream may still lie behind the hung one.
_CANDIDATES = 8


class Gpu:
    """This rank's device. The training thread makes it during a healthy step, since making streams needs the driver."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._zero = torch.zeros(1, device=device)
        self._candidates = [torch.cuda.Stream(device) for _ in range(_CANDIDATES)]

    def mark(self) -> AsyncScalar:
        """Returns a value that arrives once the current stream has done all that is queued on it."""
        return AsyncScalar(self._zero)

    def free_stream(self, seconds: float) -> torch.cuda.Stream | None:
        """Returns a stream on which a copy arrives within that time. If the driver's lock is held, it blocks."""
        marks = []
        for stream in self._candidates:
            with torch.cuda.stream(stream):
                marks.append((self.mark(), stream))
        wait_until(lambda: any(mark.read() for mark, _ in marks), seconds)
        return next((stream for mark, stream in marks if mark.read()), None)


@contextlib.contextmanager
def working_on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Keeps this thread's GPU work on that stream. Aborting the hung collective would run the steps behind it."""
    if stream is None:
        yield
        return
    with (
        torch.cuda.device(stream.device),
        torch.cuda.stream(stream),
        replaced_here(torch.cuda, "synchronize", lambda *_, **__: stream.synchronize()),
        replaced_here(torch.cuda, "empty_cache", lambda _: None),  # cudaFree waits for the whole device.
    ):
        yield
