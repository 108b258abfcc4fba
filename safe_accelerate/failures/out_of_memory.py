"""Explains an out-of-memory error: what holds the memory, whether it grew, and whether the batch was unusual."""

import re
import resource
from typing import NamedTuple

import torch

from ..compat import cuda_allocator, data_loader, frames
from ..report import causes
from ..report.causes import Cause
from ..report.text import name_bytes, sentence
from ..runtime import stacks, state
from ..runtime.user_code import Line
from . import growth, holdings, kept_graphs, memory_samples
from .growth import HOST, Growth, History
from .holdings import FullGpu, Holdings

_NO_BATCH_FITS = "No executable batch size found"  # accelerate raises this once it has caught the last such error.
_LEAST_PASSES = 4
_MOST_PROCESSES_SHOWN = 3
_DETACH = "keep `loss.detach()` or `loss.item()` instead of a loss or an output, and evaluate under `torch.no_grad()`."


class _Usage(NamedTuple):
    """The memory of the device that ran out."""

    device: torch.device
    used: int  # by tensors on a GPU, and by the whole process on the host
    requested: int  # 0 if unknown
    held: Holdings


def explain(error: BaseException, text: str, stack: list[Line], cause: Cause) -> Cause | None:
    """Returns `cause` with figures and with the advice that they support, or None if the error is of another kind."""
    if data_loader.original_error(error):
        return None  # It was a loader's worker that ran out, and this process's figures say nothing about that.
    full = state.current[holdings.Known].full_gpu
    if full and full.step == state.current.step and (_NO_BATCH_FITS in text or "Tried to allocate" in text):
        usage = _Usage(torch.device("cuda", full.number), full.allocated, full.requested, full.held)
        facts, advice = _about_the_gpu(full)
        if _NO_BATCH_FITS in text:
            facts.insert(0, f"{text} These are the figures of the last try.")
        cause = cause._replace(what=causes.OUT_OF_GPU_MEMORY, detail="")
    elif cause.what == causes.OUT_OF_GPU_MEMORY and (gpus := memory_samples.gpus_in_use()):
        # cuBLAS, NCCL and the driver allocate for themselves, so only the present figures are known.
        used, index = max((cuda_allocator.allocated_and_reserved(each)[0], each) for each in gpus)
        usage = _Usage(device := torch.device("cuda", index), used, 0, holdings.measure(device))
        facts, advice = [text], _about_others(holdings.other_processes(index), _capacity(index))
    elif cause.what == causes.OUT_OF_HOST_MEMORY and (used := memory_samples.host_bytes()):
        asked = re.search(r"allocate (\d+) bytes", text)
        usage = _Usage(device := torch.device(HOST), used, int(asked[1]) if asked else 0, holdings.measure(device))
        facts, advice = [text, *_about_the_limit()], []
    else:
        return None
    facts.append(_about_holdings(usage))
    if grown := growth.find(state.current[History].on(str(usage.device)), str(usage.device), usage.requested):
        advice.insert(0, _about_growth(error, stack, usage, grown))
        return cause._replace(advice="\n".join(facts + advice), detail=f"its memory {grown}")
    batch_facts, batch_advice = _about_the_batch(stack)
    advice = [*advice, *batch_advice] or [
        *_about_one_long_graph(error, usage),
        _about_what_is_largest(usage, may_shrink_the_batch=_NO_BATCH_FITS not in text),
    ]
    return cause._replace(advice="\n".join(facts + batch_facts + advice))


def _capacity(index: int) -> int:
    return int(torch.cuda.get_device_properties(index).total_memory)


def _about_the_gpu(full: FullGpu) -> tuple[list[str], list[str]]:
    """Returns the facts about the whole GPU, and advice if other processes hold much of it."""
    capacity, others = _capacity(full.number), holdings.other_processes(full.number)
    outside = max(capacity - full.free - full.reserved, 0)
    facts = [
        f"torch asked for {name_bytes(full.requested)} on cuda:{full.number}, where {name_bytes(full.free)} of "
        f"{name_bytes(capacity)} were free. It had {name_bytes(full.reserved - full.allocated)} reserved and unused. "
        f"CUDA itself, NCCL and any other processes held {name_bytes(outside)}."
    ]
    if full.allowed < capacity:
        facts.append(f"A memory fraction limits this process to {name_bytes(full.allowed)}.")
    would_have_fitted = full.free < full.requested <= full.free + sum(others.values())
    return facts, _about_others(others, capacity) if would_have_fitted else []


def _about_others(others: dict[int, int], capacity: int) -> list[str]:
    if sum(others.values()) < capacity / 10:
        return []
    largest = sorted(others, key=others.__getitem__, reverse=True)[:_MOST_PROCESSES_SHOWN]
    listed = ", ".join(f"pid {pid} has {name_bytes(others[pid])}" for pid in largest)
    return [
        f"Other processes hold {name_bytes(sum(others.values()))} of this GPU ({listed}). Give the rank a free GPU."
    ]


def _about_the_limit() -> list[str]:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return [f"Its address space is limited to {name_bytes(limit)} (`ulimit -v`)."] if limit > 0 else []


def _about_holdings(usage: _Usage) -> str:
    held, is_host = usage.held, usage.device.type == HOST
    whole = f"{'The process' if is_host else 'Tensors'} held {name_bytes(usage.used)}"
    parts = {"weights": held.weights, "gradients": held.gradients, "optimizer state": held.optimizer_state}
    listed = ", ".join(f"{name} {name_bytes(size)}" for name, size in parts.items() if size)
    rest = (
        f"{'everything else' if is_host else 'activations and the rest'} {name_bytes(max(usage.used - held.total, 0))}"
    )
    return f"{whole}: {listed}, {rest}." if listed else f"{whole}."


def _about_growth(error: BaseException, stack: list[Line], usage: _Usage, grown: Growth) -> str:
    kept = kept_graphs.find(error, usage.device, grown.old_nodes_end, enough := grown.total / 4)
    earlier = "earlier steps" if grown.unit == "step" else "earlier batches"
    if kept.size >= (enough if kept.is_complete else min(enough, 2 * grown.rate)):
        through = f", which the script keeps through `{kept.holder}`" if kept.holder else ""
        return f"The autograd graphs of {earlier} hold at least {name_bytes(kept.size)}{through}.\n{sentence(_DETACH)}"
    if grown.unit == "batch" and "evaluation_loop" in stacks.framework_functions(stack):
        on_gpu = "" if usage.device.type == HOST else " Or move them to the host, with `eval_accumulation_steps=1`."
        return (
            "Trainer keeps the predictions of all batches for its metrics. "
            f"Make them smaller with `preprocess_logits_for_metrics`.{on_gpu}"
        )
    return causes.SOMETHING_IS_KEPT


def _about_one_long_graph(error: BaseException, usage: _Usage) -> list[str]:
    """Describes a graph of many forward passes. A loop with no loader and no optimizer leaves no samples to go by."""
    kept = kept_graphs.find(error, usage.device)
    samples = state.current[History].on(str(usage.device))["step"]
    fixed = min((each.used for each in samples), default=usage.held.total)
    if kept.passes < _LEAST_PASSES or kept.size < (usage.used + usage.requested - fixed) / 4:
        return []
    return [
        f"The autograd graph behind `{kept.holder}` holds {name_bytes(kept.size)}. It grew to {kept.passes:,} uses of "
        f"each layer, with no backward pass.\nUnless one backward pass needs them all, {_DETACH}"
    ]


def _about_the_batch(stack: list[Line]) -> tuple[list[str], list[str]]:
    """Returns a fact if the batch was an ordinary one, and advice if it was unusually large."""
    functions, done = stacks.framework_functions(stack), None
    if "training_step" in functions:
        done = state.current.backwards - (not functions.isdisjoint(frames.BACKWARD))
    batch = state.current[memory_samples.Sampler].sizes.compare(done)
    if not batch or stacks.phase_of(stack) in ("data", "save"):
        return [], []
    shape, largest, usual = (" x ".join(map(str, each)) for each in batch[:3])
    if batch.is_unusual:
        return [], [
            f"The latest batch was unusually large. Its largest tensor is {shape}, against {usual} in a usual batch "
            f"and {largest} at most before.\nCut long samples to a maximum size, or put fewer of them in a batch."
        ]
    than = f"a little larger than any before ({largest})" if batch.is_largest else "no larger than earlier ones"
    return [f"The latest batch ({shape}) was {than}."], []


def _about_what_is_largest(usage: _Usage, may_shrink_the_batch: bool) -> str:
    held = usage.held
    if usage.device.type == HOST:
        return f"{causes.LESS_HOST_MEMORY} Or use a smaller batch." if held.weights else causes.LESS_HOST_MEMORY
    if held.total < (usage.used + usage.requested) * 2 / 3:
        if not may_shrink_the_batch:
            return "Even one sample was too much, or else the allocation does not depend on the batch size."
        return "Use a smaller batch with gradient accumulation, or gradient checkpointing."
    shard = "Shard it over more GPUs" if held.is_sharded else "Shard it over several GPUs with FSDP"
    return f"The model's own state takes most of that, whatever the batch. {shard}, or train fewer of its parameters."
