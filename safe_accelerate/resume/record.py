"""The record that we add to each rank's RNG file. It is JSON text under one extra key, which upstream ignores."""

import base64
import dataclasses
import json
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files
from ..report.text import digest
from ..system import pickles, signals

KEY = "safe_accelerate"
VERSION = 1


def command() -> str:
    return digest(sys.argv[1:])


def as_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def as_bytes(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


@dataclass
class Snapshot:
    """The random state that decides what a loader does next."""

    rng: bytes  # the states of the global generators, as in `tensors.rng.States`
    generators: dict[str, bytes]  # the states of the loader's own generators, by role


@dataclass
class Setup:
    """A loader's configuration at the start of an epoch. A resumed job uses it to match the loader to its record."""

    kind: str  # whether it is prepared, the length of its dataset and the classes of its samplers
    seeds: dict[str, int | None]  # by generator role; None if the script did not choose the seed
    attributes: dict[str, Any]  # the samplers' number and string attributes
    samples: int | None  # the batch size summed over all ranks, or None if it is not fixed
    workers: int


@dataclass
class SavedLoader:
    """One loader's position at the save, and the state needed to return to that position."""

    setup: Setup
    place: int | None  # the index among the accelerator's prepared loaders
    epoch: int  # the epoch in progress, or the next epoch if the save came between two
    is_long_lived: bool  # The script reuses the loader across epochs.
    is_trained_on: bool
    begins_in_train_mode: bool  # The models were in train mode as the job first began to read it.
    lead: int  # how many batches the script takes before its first backward pass
    sampler_seed: int | None  # of accelerate's seedable sampler
    first_seeds: dict[str, int | None]  # as in `Setup`, before accelerate gave all ranks the main one's generator
    generators: dict[str, bytes]  # at the save
    has_live_workers: bool  # Persistent workers are running, so the next epoch draws no worker seed.
    workers_draw: bool
    fetches_draw: bool  # Fetches in the rank's own process draw random numbers.
    sampler_draws: bool  # The sampler draws from the global generators for each batch.
    has_idle_epochs: bool  # The script also reads whole epochs without training on them.
    # The rest describes the epoch that was under way. Between epochs, `given` is 0.
    given: int = 0  # the batches that the script had taken, including those that it skipped
    reached: int = 0  # the position in the shuffle of the first unseen batch; above `given` after a reordering
    is_last_untrained: bool = False  # The script saved before it trained on its latest batch.
    is_finished: bool = False  # The resumed job starts `next_epoch`, unless its loader skips batches.
    next_epoch: int = 0
    has_moved_on: bool = False  # `generators` may be ahead of `given`, as when a rescue saves an earlier position.
    start: Snapshot | None = None
    shuffle: Snapshot | None = None  # the random state just before the sampler produced its first indices
    is_shuffled_by_rng: bool = False  # The sampler drew from the global generators.
    is_sampler_unfinished: bool = False  # The sampler had yielded its last index, but not yet raised StopIteration.
    digests: dict[int, str] = field(default_factory=dict)  # of the first and the next fetch, by fetch number
    rng_at_fetch: dict[int, bytes] = field(default_factory=dict)  # RNG states before recent fetches, by fetch number
    has_lost_draws: bool = False  # Some states for `rng_at_fetch` could not be read from the workers.


@dataclass
class Record:
    """All that one rank adds to a checkpoint."""

    rank: int
    world_size: int
    command: str  # a digest of the script's arguments
    seed: int | None  # torch's seed at the first `prepare` or load; None if the script did not choose it
    step: int
    accumulation: int
    lost_backwards: int  # backward passes since the last optimizer step, whose gradients are not saved
    loaders: list[SavedLoader]
    gradient_orders: list[list[int] | None]  # for each prepared model, if DDP on three or more ranks wraps it
    schedulers: list[dict[str, Any]]  # the learning rate schedulers that the checkpoint does not hold


def encode(record: Record) -> str:
    return json.dumps({"version": VERSION} | dataclasses.asdict(record), default=as_text)


def _bytes_by_name(texts: dict[str, str]) -> dict[str, bytes]:
    return {name: as_bytes(text) for name, text in texts.items()}


def _decode_loader(found: dict[str, Any]) -> SavedLoader:
    for name in ("start", "shuffle"):
        found[name] = (it := found[name]) and Snapshot(as_bytes(it["rng"]), _bytes_by_name(it["generators"]))
    found["setup"], found["generators"] = Setup(**found["setup"]), _bytes_by_name(found["generators"])
    found["digests"] = {int(number): text for number, text in found["digests"].items()}
    found["rng_at_fetch"] = {int(number): as_bytes(text) for number, text in found["rng_at_fetch"].items()}
    return SavedLoader(**found)


def read(file: Path) -> Record | None:
    """Returns the record in an RNG file, or None if the file has none that this version can use."""
    with signals.suppress(ValueError, KeyError, TypeError, AttributeError, zlib.error):
        found = json.loads(pickles.value_after(file, KEY))
        if found.pop("version") == VERSION:
            return Record(**found | {"loaders": list(map(_decode_loader, found["loaders"]))})
    return None


def read_for(rank: int, folder: Path) -> tuple[Record | None, Record | None]:
    """Returns the record for `rank`, and the record of the lowest rank in the folder.

    If `rank` has no record, it gets the lowest rank's, since many scripts save on the main rank alone.
    """
    files = {checkpoint_files.number_in(it.name) or 0: it for it in folder.iterdir() if _is_rng_file(it)}
    lowest = read(files[min(files)]) if files else None
    own = read(files[rank]) if rank in files and rank != min(files) else None
    return own or lowest, lowest


def _is_rng_file(path: Path) -> bool:
    return checkpoint_files.is_rng_state(path.name)
