"""The names of the files in accelerate's and Trainer's checkpoints."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from . import huggingface

RNG_STATE = "random_states_{}.pkl"
TRAINER_RNG_STATE = "rng_state{}.pth"
TRAINER_STATE = "trainer_state.json"
TRAINER_ARGUMENTS = "training_args.bin"
# A folder with one of these files is a checkpoint. The main rank writes it after the weights and the optimizer.
MARKERS = RNG_STATE.format(0), TRAINER_STATE
TRAINER_OPTIMIZER = "*optimizer*", "scheduler*"  # glob patterns, which match accelerate's files too
# Maps each key of an RNG file to its generator: first Trainer's keys, and then accelerate's.
RNG_KEYS = {"python": "python", "numpy": "numpy", "cpu": "cpu", "cuda": "cuda"}
RNG_KEYS |= {"random_state": "python", "numpy_random_seed": "numpy", "torch_manual_seed": "cpu"}
RNG_KEYS |= {"torch_cuda_manual_seed": "cuda"}

_RNG_STATE = re.compile(r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth")
_NO_WEIGHTS = re.compile(r"optimizer|scheduler|scaler|sampler|rng_state|training_args|dl_state_dict")
_STATE = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict|custom_checkpoint|scaler)(_\d+)?\.(bin|pt|pkl)|trainer_state\.json"
    r"|(model|pytorch_model|pytorch_model_fsdp|adapter_model)(_\d+|-\d+-of-\d+)?\.(safetensors|bin)"
)
# The temporary files of safetensors, and of `enable_jit_checkpoint`.
_TEMPORARY = re.compile(r"\.tmp\w{6}|checkpoint-is-incomplete\.txt")
_SHARD = re.compile(r"rank_?\d|\.distcp$|\.metadata$")
_OF_A_MODEL = re.compile(r"model|config|README")
_TENSORS = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".distcp", ".ckpt", ".metadata")


def is_state(name: str) -> bool:
    """Returns whether upstream writes this file at the top of a checkpoint, and cannot resume if it is truncated."""
    return bool(_STATE.fullmatch(name))


def is_needed_to_resume(name: str) -> bool:
    """Returns whether `load_state` fails without this file, in a job like the job that wrote it."""
    return is_state(name) and name.startswith(("optimizer", "scheduler", "custom_checkpoint"))


def is_per_rank(name: str) -> bool:
    """Returns whether a rank other than the main rank may write this file."""
    return is_rng_state(name) or bool(_SHARD.search(name))


def is_main_file(name: str) -> bool:
    """Returns whether this is one of the few files that show a checkpoint to be complete, for any number of ranks."""
    return name in (*MARKERS, ".metadata") or is_state(name)


def is_temporary(name: str) -> bool:
    """Returns whether upstream has this file only while it saves."""
    return bool(_TEMPORARY.fullmatch(name))


def is_upstreams(name: str) -> bool:
    return is_state(name) or is_rng_state(name) or is_temporary(name)


def may_hold_state(name: str) -> bool:
    """Returns whether the name is typical of a checkpoint's files, whoever wrote the file."""
    return name.endswith(_TENSORS) or is_upstreams(name.rpartition("/")[2])


def may_belong_to_a_model(name: str) -> bool:
    """Returns whether `save_pretrained` or `save_model` may write or delete this file."""
    return bool(_OF_A_MODEL.search(name))


def is_weights_of_a_model(name: str) -> bool:
    """Returns whether this is a weights file, index or temporary file of `save_pretrained` or `save_model`."""
    is_weights = may_hold_weights(name) or name.endswith(".index.json")
    return is_temporary(name) or (is_weights and may_belong_to_a_model(name))


def essential_for_save_state(accelerator: Any) -> list[str]:
    """Returns the files that `save_state` always writes and `load_state` needs.

    The weights are left out, because a hook may save them elsewhere.
    """
    names = [f"custom_checkpoint_{number}.pkl" for number in range(len(huggingface.custom_objects(accelerator)))]
    if not accelerator.distributed_type.startswith(("NO", "MULTI")) or not huggingface.prepared(
        accelerator, "optimizers"
    ):
        return [*names, RNG_STATE.format(0)]  # Only this file shows that the shards or the weights are complete.
    for kind in ("optimizer", "scheduler"):
        count = len(huggingface.prepared(accelerator, f"{kind}s"))
        names += [f"{kind}_{number}.bin" if number else f"{kind}.bin" for number in range(count)]
    return names + ["scaler.pt"] * (accelerator.scaler is not None)


def is_rng_state(name: str) -> bool:
    return bool(_RNG_STATE.fullmatch(name))


def rng_state_name(like: str, rank: int, world_size: int) -> str:
    """Returns the name of `rank`'s RNG file: Trainer's if the file name `like` ends in .pth, or else accelerate's."""
    is_trainers = like.endswith(".pth")
    return TRAINER_RNG_STATE.format(f"_{rank}" * (world_size > 1)) if is_trainers else RNG_STATE.format(rank)


def rng_state_of_job(saved: dict[str, Any], accumulation_step: int, world_size: int) -> dict[str, Any]:
    """Converts an RNG file's contents from a rescue's lone save to what a rank of the whole job would write.

    With several ranks, Trainer stores the state of every GPU.
    """
    if world_size > 1 and not isinstance(saved.get("cuda", []), list):
        return saved | {"cuda": sys.modules["torch"].cuda.get_rng_state_all()}
    return saved | {"step": accumulation_step} if "step" in saved else saved


def may_hold_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt", ".pth", ".distcp", ".ckpt")) and not _NO_WEIGHTS.match(name)


def number_in(name: str) -> int | None:
    """Returns the first number in a name, by which accelerate sorts checkpoints, or None."""
    return int(found[0]) if (found := re.search(r"[0-9]+", name)) else None


def is_rng_file(destination: Any) -> bool:
    """Returns whether what `torch.save` has been given to write to is the path of an RNG file."""
    return isinstance(destination, str | os.PathLike) and is_rng_state(os.fsdecode(os.path.basename(destination)))


def is_shards_folder(name: str) -> bool:
    return bool(re.fullmatch(r"(pytorch_model_fsdp|optimizer|pytorch_model)(_\d+)?", name))


def is_optimizer(name: str) -> bool:
    return name.startswith("optimizer")


def numbered_checkpoints(accelerator: Any) -> dict[int, Path]:
    """Returns the checkpoints that automatic naming has made, by their numbers."""
    is_automatic = accelerator.project_configuration.automatic_checkpoint_naming
    home = Path(accelerator.project_dir, "checkpoints") if is_automatic else None
    paths = list(home.iterdir()) if home and home.is_dir() else []
    return {number: each for each in paths if (number := number_in(each.name)) is not None}


def folder_to_load(accelerator: Any, given: Any) -> Path | None:
    """Returns the folder that `load_state(given)` reads, or None if there is none."""
    if isinstance(given, str | os.PathLike):
        return Path(given).expanduser()
    return numbered[max(numbered)] if (numbered := numbered_checkpoints(accelerator)) else None
