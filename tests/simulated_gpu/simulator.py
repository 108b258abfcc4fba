"""Loads kernels.cpp once torch is imported, and lets a test count and break things."""

import ctypes
import os

import wrapt


class Counters(ctypes.Structure):
    """Totals for this process, as in simulator.h. Sends and receives count as collectives."""

    _fields_ = tuple(
        (name, ctypes.c_long) for name in ("collectives", "collective_bytes", "host_waits", "event_queries")
    )


_library = ctypes.CDLL(None)
counters = Counters.in_dll(_library, "simulated_gpu_counters")


def break_link(with_error=False):
    """From now on nothing that this process sends arrives. NCCL may also report an asynchronous error."""
    _library.simulated_gpu_break_link(with_error)


def break_copies(source, target):
    """From now on a copy from the one device to the other delivers zeros."""
    _library.simulated_gpu_break_copies(source, target)


def fail_a_kernel():
    """Queues a kernel on the default stream that fails with a device-side assert."""
    _library.simulated_gpu_fail_a_kernel()


@wrapt.when_imported("torch")
def _use_cpu_kernels(torch):
    ctypes.CDLL(os.path.join(os.environ["SIMULATED_GPU_BUILD"], "kernels.so"))
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
