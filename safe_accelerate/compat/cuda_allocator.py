"""Access to the counters and the out-of-memory observers of torch's CUDA allocator. Nothing here starts CUDA."""

from collections.abc import Callable

import torch

from ..system import signals

# Takes the device, the bytes asked for, the bytes that this process may use, and the bytes that are free on the device.
Observer = Callable[[int, int, int, int], None]


def observe_out_of_memory(observer: Observer) -> None:
    """Has the allocator call `observer` just before it raises, from the time that the script starts CUDA.

    The observer runs on the allocating thread, with the allocator's lock released. An error in it would replace the
    allocator's own. torch has no way to remove it.
    """

    def attach() -> None:
        with signals.suppress(RuntimeError):  # cudaMallocAsync and pluggable allocators have no observers.
            vars(torch._C)["_cuda_attach_out_of_memory_observer"](observer)

    if "_cuda_attach_out_of_memory_observer" in vars(torch._C):
        vars(torch.cuda)["_lazy_call"](attach)


def allocated_and_reserved(device: int) -> tuple[int, int]:
    """Returns the bytes in tensors and the bytes taken from the driver, or zeros if the allocator does not count them.

    Never call this on the watchdog thread or a side thread. It waits for the allocator's lock while it holds the GIL,
    and the training thread holds that lock during `cudaFree`, which a hung collective blocks for good.
    """
    with signals.suppress(RuntimeError, KeyError):
        counters = torch.cuda.memory_stats_as_nested_dict(device)
        return counters["allocated_bytes"]["all"]["current"], counters["reserved_bytes"]["all"]["current"]
    return 0, 0
