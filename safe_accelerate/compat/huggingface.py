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


def shared_state(name: str = "PartialState") -> dict[str, Any]:
    """The state of that class, or AcceleratorState. Making an instance to ask would start the process group."""
    state = getattr(sys.modules.get("accelerate.state"), name, None)
    return state._shared_state if state else {}


def is_in_partial_state(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "accelerate.state"


def timeout_given_to(partial_state_constructor: FrameType) -> timedelta | None:
    return cast(timedelta | None, partial_state_constructor.f_locals.get("kwargs", {}).get("timeout"))


def has_parallelism_config(frame: FrameType) -> bool:
    """Whether it is an Accelerator's constructor that was given one."""
    is_accelerator = frame.f_globals.get("__name__") == "accelerate.accelerator"
    return is_accelerator and bool(frame.f_locals.get("parallelism_config"))


def world_size() -> int:
    dist = sys.modules["torch.distributed"]
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def prepared(accelerator: Any, kind: str) -> list[Any]:
    """Its models, optimizers, schedulers or dataloaders."""
    return cast("list[Any]", getattr(accelerator, f"_{kind}"))


models_and_optimizers = operator.attrgetter("_models", "_optimizers")  # of an accelerator, for use on every step


def custom_objects(accelerator: Any) -> list[Any]:
    """Those from `register_for_checkpointing`."""
    return cast("list[Any]", accelerator._custom_objects)


def save_hooks(accelerator: Any) -> list[Any]:
    return list(accelerator._save_model_state_pre_hook.values())


def unwrapped(prepared: Any) -> list[Any]:
    """A prepared model or scheduler, and what lies inside each of its wrappers."""
    if (modules := vars(prepared).get("_modules")) is None:
        return [prepared, getattr(prepared, "scheduler", prepared)]
    inside = [modules[name] for name in ("module", "_orig_mod") if modules.get(name) is not None]
    return [prepared, *(each for inner in inside for each in unwrapped(inner))]


def has_several_nodes() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")


def is_trainers_save(function: Any) -> bool:
    return bool(function.__name__ == "_save_checkpoint")


def saves_before_returning(accelerator: Any) -> bool:
    """False for backends that we do not know, and for DeepSpeed's engines that write in the background."""
    engines = {type(it).__name__ for it in (getattr(m, "checkpoint_engine", 0) for m in accelerator._models) if it}
    is_known = accelerator.distributed_type.startswith(("NO", "MULTI", "FSDP", "DEEPSPEED"))
    return bool(is_known and engines <= {"TorchCheckpointEngine"} and "smdistributed" not in sys.modules)


def is_sharded_by_transformers(model: Any) -> bool:
    """Whether its `save_pretrained` has collectives."""
    return bool(getattr(model, "_tp_size", None) or getattr(getattr(model, "config", None), "distributed_config", None))


def is_sharded(value: Any) -> bool:
    """Whether a parameter or an optimizer holds only this rank's part."""
    kinds = {each.__name__ for each in type(value).__mro__}
    return bool(kinds & {"DTensor", "FlatParameter", "ZeroRedundancyOptimizer"}) or hasattr(value, "_fsdp_flattened")


def is_stateful(loader: Any) -> bool:
    return bool(getattr(loader, "use_stateful_dataloader", False))


def has_been_freed(accelerator: Any) -> bool:
    """Whether `save_state` would find nothing to save, as after `free_memory`."""
    return not (accelerator._models or accelerator._optimizers)


def save_checkpoint_of(trainer: Any) -> None:
    """As its own loop does."""
    trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def gives_its_own_batches(loader: Any) -> bool:
    """Whether a prepared loader gives each batch that its torch loader does."""
    return not hasattr(loader, "slice_fn") and not getattr(loader, "skip_batches", 0)


def shard_of(loader: Any) -> Any:
    """The batch sampler that a prepared loader draws from."""
    return getattr(loader, "_index_sampler", None)


def batch_being_shared(shares: Any) -> Any:
    """The latest batch that a BatchSamplerShard's generator has drawn, whichever rank it is for. None if not known."""
    frame = getattr(shares, "gi_frame", None)
    return frame.f_locals.get("batch") if frame else None


def is_sharded_loader(loader: Any) -> bool:
    """Whether accelerate shares its batches out by index. One that skips batches has another wrapper round that."""
    shard = shard_of(loader)
    return type(shard).__name__ == "BatchSamplerShard" and getattr(shard, "num_processes", 1) > 1


def shares_batches(accelerator: Any) -> bool:
    """Whether several ranks work on one batch, as under tensor, context or sequence parallelism."""
    config = getattr(accelerator, "parallelism_config", None)
    sizes = [getattr(config, f"{name}_size", 1) for name in ("tp", "cp", "sp")]
    if accelerator.distributed_type == "DEEPSPEED":
        given = accelerator.deepspeed_config
        sizes += [given.get("tensor_parallel", {}).get("autotp_size", 1), given.get("sequence_parallel_size", 1)]
    return any((size or 1) > 1 for size in sizes) or any(map(is_sharded_by_transformers, accelerator._models))
