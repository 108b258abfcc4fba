"""The names of the files in accelerate's and Trainer's checkpoints."""

import re

RNG_STATE = "random_states_{}.pkl"
TRAINER_RNG_STATE = "rng_state{}.pth"
TRAINER_STATE = "trainer_state.json"
TRAINER_OPTIMIZER = "*optimizer*", "scheduler*"  # patterns, which fit accelerate's files too

_RNG_STATE = re.compile(r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth")
_NO_WEIGHTS = re.compile(r"optimizer|scheduler|scaler|sampler|rng_state|training_args|dl_state_dict")


def is_rng_state(name: str) -> bool:
    return bool(_RNG_STATE.fullmatch(name))


def may_hold_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt", ".pth", ".distcp", ".ckpt")) and not _NO_WEIGHTS.match(name)


def number_in(name: str) -> int | None:
    """The one by which accelerate sorts checkpoints."""
    return int(found[0]) if (found := re.search(r"[0-9]+", name)) else None
