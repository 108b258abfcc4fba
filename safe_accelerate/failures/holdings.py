"""Measures what holds a device's memory. For a GPU it does so as the allocator raises, and keeps only numbers."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..compat import cuda_allocator, ddp, dynamo, huggingface, torch_internals
from ..log import contained
from ..runtime import state
from ..system import background, signals
from ..tensors import nested, weights

_NVML_SECONDS = 0.3


class Holdings(NamedTuple):
    """The bytes that the prepared models and optimizers hold on one device."""

    weights: int
    gradients: int  # including DDP's buckets
    optimizer_state: int
    is_sharded: bool

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state


class FullGpu(NamedTuple):
    """A GPU's memory, in bytes, at the moment when an allocation failed."""

    number: int
    requested: int
    allowed: int  # less than the GPU has, if the script has set a fraction
    free: int
    allocated: int
    reserved: int
    held: Holdings
    step: int


@dataclass
class Known:
    """The script's accelerators, and the figures of the allocator's latest failure."""

    accelerators: WeakSet[Any] = field(default_factory=WeakSet)
    is_observing: bool = False
    full_gpu: FullGpu | None = None


def on_accelerator(accelerator: Any) -> None:
    """Remembers the accelerator without keeping it alive, and starts to observe torch's CUDA allocator."""
    (own := state.current[Known]).accelerators.add(accelerator)
    if not own.is_observing:
        own.is_observing = True
        cuda_allocator.observe_out_of_memory(_on_full_gpu)


@dynamo.only_inlined(callees=True)
def _on_full_gpu(index: int, requested: int, allowed: int, free: int) -> None:
    """Records the figures, which unwinding the stack would change. It is silent, as the error may be caught."""
    if state.current.membership:
        with contained("the figures of a full GPU"), signals.suppress(MemoryError):
            counters, held = cuda_allocator.allocated_and_reserved(index), measure(torch.device("cuda", index))
            full = FullGpu(index, requested, allowed, free, *counters, held, state.current.step)
            state.current[Known].full_gpu = full


def prepared(kind: str) -> list[Any]:
    """Returns all accelerators' "models" or "optimizers"."""
    return [it for each in list(state.current[Known].accelerators) for it in huggingface.prepared(each, kind)]


def storage_on(device: torch.device, tensor: Tensor) -> tuple[int, int]:
    """Returns the address and size of a tensor's storage, or zeros if it has none on the device."""
    local = torch_internals.local_shard(tensor)
    try:
        if local.device == device and not nn.parameter.is_lazy(local):
            return (storage := local.untyped_storage()).data_ptr(), storage.nbytes()
    except RuntimeError as error:  # It is sparse, or a subclass that wraps other tensors.
        signals.reraise_from_handler(error)
    return 0, 0


def measure(device: torch.device) -> Holdings:
    """Adds up the storages of the prepared models and optimizers. Tensors that share a storage count once."""
    counted: set[int] = set()

    def size(tensors: Iterable[Tensor | None]) -> int:
        storages = dict(storage_on(device, each) for each in tensors if each is not None)
        new = storages.keys() - counted
        counted.update(new)
        return sum(storages[address] for address in new)

    models = [each for each in prepared("models") if isinstance(each, nn.Module)]
    optimizers = [each.optimizer for each in prepared("optimizers")]
    # Inside a pass, FSDP's modules hold the gathered parameters, and only the optimizer has the shards.
    parameters: list[Tensor] = [it for each in models for it in each.parameters()]
    parameters += [it for each in optimizers if hasattr(each, "param_groups") for it in weights.parameters_of(each)]
    states = [list(getattr(each, "state", {}).values()) for each in optimizers]
    return Holdings(
        size([*parameters, *(it for each in models for it in each.buffers())]),
        size(each.grad for each in parameters if each.is_leaf) + _bucket_bytes(device),
        size(nested.tensors_in(states)),
        any(map(huggingface.is_sharded, parameters)),
    )


def _bucket_bytes(device: torch.device) -> int:
    """Returns the size of DDP's buckets, apart from those that have been counted as the gradients' storage."""
    return sum(
        each.numel() * each.element_size()
        for wrapper in list(state.current.ddp_models)
        for each in ddp.reduced_parameters(wrapper)
        if each.device == device and not (wrapper.gradient_as_bucket_view and each.grad is not None)
    )


def other_processes(index: int) -> dict[int, int]:
    """Returns the bytes that each other process holds on a GPU, by pid. It waits up to 0.3 s for NVML.

    It is empty if NVML cannot tell. Inside a container NVML gives the host's pids, so ours cannot be told apart.
    """

    def ask() -> dict[int, int]:
        try:
            import pynvml

            pynvml.nvmlInit()
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
                return {it.pid: it.usedGpuMemory or 0 for it in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            finally:
                pynvml.nvmlShutdown()
        except Exception:  # The bindings raise more than NVMLError.
            return {}

    found: dict[int, int] = background.within(_NVML_SECONDS, ask, {})
    return found if found.pop(os.getpid(), None) is not None else {}
