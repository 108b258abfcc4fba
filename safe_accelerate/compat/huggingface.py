"""The private state of accelerate, transformers, diffusers and datasets. This imports none of them."""

import operator
import os
import sys
from datetime import timedelta
from types import FrameType
from typing import Any, cast

NO_SPLIT_MODULES = "_no_split_modules"  # a model's attribute: the classes that a device_map keeps whole
DATASET_INDICES = "_indices"  # a dataset's attribute: its rows, once it has been selected from or shuffled
# The methods of a Trainer or of a callback that take part in saving a checkpoint.
TRAINER_SAVE_METHODS = ("on_save", "state", "save_model", "_save", "_save_checkpoint")
SCHEDULE_MODULES = ("transformers.optimization", "diffusers.optimization")


def shared_state(name: str = "PartialState") -> dict[str, Any]:
    """Returns the shared state of PartialState or AcceleratorState.

    Making an instance would start the process group.
    """
    state = getattr(sys.modules.get("accelerate.state"), name, None)
    return state._shared_state if state else {}


def is_in_partial_state(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "accelerate.state"


def timeout_given_to(partial_state_constructor: FrameType) -> timedelta | None:
    return cast(timedelta | None, partial_state_constructor.f_locals.get("kwargs", {}).get("timeout"))


def has_parallelism_config(frame: FrameType) -> bool:
    """Returns whether `frame` is the constructor of an Accelerator that was given a `parallelism_config`."""
    is_accelerator = frame.f_globals.get("__name__") == "accelerate.accelerator"
    return is_accelerator and bool(frame.f_locals.get("parallelism_config"))


def world_size() -> int:
    dist = sys.modules["torch.distributed"]
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def prepared(accelerator: Any, kind: str) -> list[Any]:
    """Returns the accelerator's prepared objects. `kind` is "models", "optimizers", "schedulers" or "dataloaders"."""
    return cast("list[Any]", getattr(accelerator, f"_{kind}"))


models_and_optimizers = operator.attrgetter("_models", "_optimizers")  # of an accelerator, for use on every step


def custom_objects(accelerator: Any) -> list[Any]:
    """Returns the objects given to `register_for_checkpointing`."""
    return cast("list[Any]", accelerator._custom_objects)


def save_hooks(accelerator: Any) -> list[Any]:
    return list(accelerator._save_model_state_pre_hook.values())


def unwrapped(prepared: Any) -> list[Any]:
    """Returns a prepared model or scheduler, followed by the object inside each of its wrappers."""
    if (modules := vars(prepared).get("_modules")) is None:
        return [prepared, getattr(prepared, "scheduler", prepared)]
    inside = [modules[name] for name in ("module", "_orig_mod") if modules.get(name) is not None]
    return [prepared, *(each for inner in inside for each in unwrapped(inner))]


def has_several_nodes() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")


def is_trainers_save(function: Any) -> bool:
    return bool(function.__name__ == "_save_checkpoint")


def saves_before_returning(accelerator: Any) -> bool:
    """Returns whether a save has written its files when it returns.

    This is False for unknown backends, and for DeepSpeed's engines that write in the background.
    """
    engines = {type(it).__name__ for it in (getattr(m, "checkpoint_engine", 0) for m in accelerator._models) if it}
    is_known = accelerator.distributed_type.startswith(("NO", "MULTI", "FSDP", "DEEPSPEED"))
    return bool(is_known and engines <= {"TorchCheckpointEngine"} and "smdistributed" not in sys.modules)


def is_sharded_by_transformers(model: Any) -> bool:
    """Returns whether transformers has sharded the model, so that its `save_pretrained` makes collectives."""
    return bool(getattr(model, "_tp_size", None) or getattr(getattr(model, "config", None), "distributed_config", None))


def is_sharded(value: Any) -> bool:
    """Returns whether a parameter or an optimizer holds only this rank's part."""
    kinds = {each.__name__ for each in type(value).__mro__}
    return bool(kinds & {"DTensor", "FlatParameter", "ZeroRedundancyOptimizer"}) or hasattr(value, "_fsdp_flattened")


def is_stateful(loader: Any) -> bool:
    return bool(getattr(loader, "use_stateful_dataloader", False))


def has_been_freed(accelerator: Any) -> bool:
    """Returns whether `save_state` would find nothing to save, as after `free_memory`."""
    return not (accelerator._models or accelerator._optimizers)


def save_checkpoint_of(trainer: Any) -> None:
    """Saves a checkpoint and runs the `on_save` callbacks, as Trainer's own loop does."""
    trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def gives_its_own_batches(loader: Any) -> bool:
    """Returns whether a prepared loader yields every batch of its torch loader, with no slicing or skipping."""
    return not hasattr(loader, "slice_fn") and not getattr(loader, "skip_batches", 0)


def shard_of(loader: Any) -> Any:
    """Returns the batch sampler that a prepared loader draws from."""
    return getattr(loader, "_index_sampler", None)


def batch_being_shared(shares: Any) -> Any:
    """Returns the latest batch that a BatchSamplerShard's generator has drawn, for any rank, or None if unknown."""
    frame = getattr(shares, "gi_frame", None)
    return frame.f_locals.get("batch") if frame else None


def is_sharded_loader(loader: Any) -> bool:
    """Returns whether accelerate shards the loader by index.

    This is False for a loader that skips batches, whose sampler has another wrapper.
    """
    shard = shard_of(loader)
    return type(shard).__name__ == "BatchSamplerShard" and getattr(shard, "num_processes", 1) > 1


def shares_batches(accelerator: Any) -> bool:
    """Returns whether several ranks work on one batch, as under tensor, context or sequence parallelism."""
    config = getattr(accelerator, "parallelism_config", None)
    sizes = [getattr(config, f"{name}_size", 1) for name in ("tp", "cp", "sp")]
    if accelerator.distributed_type == "DEEPSPEED":
        given = accelerator.deepspeed_config
        sizes += [given.get("tensor_parallel", {}).get("autotp_size", 1), given.get("sequence_parallel_size", 1)]
    return any((size or 1) > 1 for size in sizes) or any(map(is_sharded_by_transformers, accelerator._models))


def load_hooks(accelerator: Any) -> list[Any]:
    return list(accelerator._load_model_state_pre_hook.values())


def _is_a(value: Any, *names: str) -> bool:
    return any(each.__name__ in names and each.__module__ == "accelerate.data_loader" for each in type(value).__mro__)


def is_prepared_loader(loader: Any) -> bool:
    return _is_a(loader, "DataLoaderShard", "DataLoaderDispatcher")


def is_seedable(sampler: Any) -> bool:
    return _is_a(sampler, "SeedableRandomSampler")


def own_dataset(loader: Any) -> Any:
    """Returns the script's dataset, without the wrapper in which accelerate shards a stream."""
    return loader.dataset.dataset if _is_a(loader.dataset, "IterableDatasetShard") else loader.dataset


def batches_dropped(loader: Any) -> int:
    """Returns how many batches a loader fetches and drops, which is how `skip_first_batches` skips a stream."""
    return int(vars(loader).get("skip_batches", 0))


def fetches_per_batch(loader: Any) -> int:
    """Returns how many batches of torch's loader go into one of this loader's. A dispatcher takes one for each rank."""
    is_shared = getattr(loader, "split_batches", False) or vars(loader).get("submesh_tp") is not None
    return world_size() if _is_a(loader, "DataLoaderDispatcher") and not is_shared else 1


def batches_per_global_batch(loader: Any) -> int:
    """Returns how many batches of the script's batch size all ranks take together."""
    shard = shard_of(loader)
    while _is_a(shard, "SkipBatchSampler"):
        shard = shard.batch_sampler
    if _is_a(shard, "BatchSamplerShard"):
        return 1 if shard.split_batches else int(shard.num_processes)
    return fetches_per_batch(loader) if _is_a(loader, "DataLoaderDispatcher") else world_size()


def is_in_a_loader(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "accelerate.data_loader"


def saver_of_rng(caller: FrameType) -> tuple[Any, Any]:
    """Returns the accelerator and the Trainer, if any, for which `caller` writes an RNG file, or two Nones."""
    where = caller.f_globals.get("__name__"), caller.f_code.co_name
    if where == ("transformers.trainer", "_save_rng_state"):
        return caller.f_locals["self"].accelerator, caller.f_locals["self"]
    is_save_state = where == ("accelerate.checkpointing", "save_accelerator_state") and caller.f_back is not None
    owner = caller.f_back.f_locals.get("self") if is_save_state and caller.f_back else None
    return (owner if hasattr(owner, "_dataloaders") else None), None


def steps_counted_by(optimizer: Any) -> int | None:
    """Returns how many steps the optimizer's state has counted, or None. It reads nothing from a GPU."""
    counts = [each.get("step") for each in optimizer.state.values() if isinstance(each, dict)]
    return max((int(it) for it in counts if it is not None and getattr(it, "is_cpu", True)), default=None)


def is_dispatcher(loader: Any) -> bool:
    """Returns whether the main rank reads all batches of a prepared loader, and sends the other ranks theirs."""
    return _is_a(loader, "DataLoaderDispatcher")


def part_of_stream(dataset: Any, depth: int = 2) -> tuple[int, int] | None:
    """Returns which of how many parts `split_dataset_by_node` has made a stream, or None if it is not split.

    It also looks into a dataset that wraps exactly one stream.
    """
    attributes = getattr(dataset, "__dict__", {})
    if (part := attributes.get("_distributed")) is not None and type(part).__module__.startswith("datasets."):
        return (int(part.rank), int(part.world_size)) if part.world_size > 1 else None
    stream = sys.modules["torch.utils.data"].IterableDataset
    inner = [each for each in attributes.values() if issubclass(type(each), stream)]
    return part_of_stream(inner[0], depth - 1) if len(inner) == 1 and depth else None


def advances_for_each_rank(scheduler: Any) -> bool:
    """Returns whether a prepared scheduler advances once for each rank at every call."""
    return (
        type(scheduler).__name__ == "AcceleratedScheduler"
        and scheduler.step_with_optimizer
        and not scheduler.split_batches
    )


def batches_in(loader: Any) -> int | None:
    """Returns the batches in this rank's epoch of a loader that is sharded by index, or None if that is unknown."""
    shard = shard_of(loader)
    is_plain = is_sharded_loader(loader) and type(shard.batch_sampler).__module__.startswith("torch.")
    try:
        return len(shard) if is_plain else None
    except TypeError:  # Its sampler has no length.
        return None


def progress_bars() -> dict[int, tuple[int, Any]]:
    """Returns the count and the total of each of tqdm's open progress bars, by the bar's id."""
    bars = getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", ())
    return {id(each): (getattr(each, "n", 0), getattr(each, "total", None)) for each in list(bars)}
