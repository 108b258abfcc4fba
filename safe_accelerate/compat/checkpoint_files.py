"""The names of the files in accelerate's and Trainer's checkpoints."""

import re
import sys
from typing import Any

RNG_STATE = "random_states_{}.pkl"
TRAINER_RNG_STATE = "rng_state{}.pth"
TRAINER_STATE = "trainer_state.json"
TRAINER_OPTIMIZER = "*optimizer*", "scheduler*"  # patterns, which fit accelerate's files too
# Whose state each key of an RNG file holds: first Trainer's keys, and then accelerate's.
RNG_KEYS = {"python": "python", "numpy": "numpy", "cpu": "cpu", "cuda": "cuda"}
RNG_KEYS |= {"random_state": "python", "numpy_random_seed": "numpy", "torch_manual_seed": "cpu"}
RNG_KEYS |= {"torch_cuda_manual_seed": "cuda"}

_RNG_STATE = re.compile(r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth")
_NO_WEIGHTS = re.compile(r"optimizer|scheduler|scaler|sampler|rng_state|training_args|dl_state_dict")


def is_rng_state(name: str) -> bool:
    return bool(_RNG_STATE.fullmatch(name))


def rng_state_name(like: str, rank: int, world_size: int) -> str:
    """That rank's, in a checkpoint that has a file of that name."""
    is_trainers = like.endswith(".pth")
    return TRAINER_RNG_STATE.format(f"_{rank}" * (world_size > 1)) if is_trainers else RNG_STATE.format(rank)


def rng_state_of_job(saved: dict[str, Any], accumulation_step: int, world_size: int) -> dict[str, Any]:
    """An RNG file's content as a rank of that job writes it. With several ranks, Trainer has every GPU's state."""
    if world_size > 1 and not isinstance(saved.get("cuda", []), list):
        return saved | {"cuda": sys.modules["torch"].cuda.get_rng_state_all()}
    return saved | {"step": accumulation_step} if "step" in saved else saved


def may_hold_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt", ".pth", ".distcp", ".ckpt")) and not _NO_WEIGHTS.match(name)


def number_in(name: str) -> int | None:
    """The one by which accelerate sorts checkpoints."""
    return int(found[0]) if (found := re.search(r"[0-9]+", name)) else None
