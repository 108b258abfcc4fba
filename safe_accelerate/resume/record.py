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

    rng: bytes  # of the global generators, as in `tensors.rng.States`
    generators: dict[str, bytes]  # of the loader's own, by their role


@dataclass
class Setup:
    """What a loader is like as an epoch begins. A resumed job finds the loader's record by this."""

    kind: str  # whether it is prepared, the length of its dataset and the classes of its samplers
    seeds: dict[str, int | None]  # of its generators, by their role; None for one that the script has not chosen
    attributes: dict[str, Any]  # the numbers and strings on samplers of the script's own
    samples: int | None  # in one batch of all ranks together, if that is fixed
    workers: int


@dataclass
class SavedLoader:
    """How far one loader had come at the save, and what it takes to get there again."""

    setup: Setup
    place: int | None  # among the accelerator's prepared loaders
    epoch: int  # the one that was under way, or else the next
    is_long_lived: bool  # It has been used for several epochs, and is not made anew for each.
    is_trained_on: bool
    begins_in_train_mode: bool  # The models were in train mode as the job first began to read it.
    lead: int  # how many batches the script takes before its first backward pass
    sampler_seed: int | None  # of accelerate's seedable sampler
    first_seeds: dict[str, int | None]  # as in `Setup`, before accelerate gave all ranks the main one's generator
    generators: dict[str, bytes]  # at the save
    has_live_workers: bool  # They are persistent, so the next epoch draws no seed for them.
    workers_draw: bool
    fetches_draw: bool  # in the rank's own process
    sampler_draws: bool  # from the global generators, for each batch anew
    has_idle_epochs: bool  # The script also reads whole epochs without training on them.
    # The rest describes the epoch that was under way. Between epochs, `given` is 0.
    given: int = 0  # the batches that the script had taken, including those that it skipped
    reached: int = 0  # the first batch of the shuffle that it had not taken; more than `given` after a reordering
    is_last_untrained: bool = False  # The script saved before it trained on its latest batch.
    is_finished: bool = False  # Unless the script skips, it means to begin the next epoch, which is `next_epoch`.
    next_epoch: int = 0
    has_moved_on: bool = False  # A rescue has saved an earlier batch, so `generators` may be too far ahead.
    start: Snapshot | None = None
    shuffle: Snapshot | None = None  # as the sampler was first asked for indices
    is_shuffled_by_rng: bool = False  # The sampler drew from the global generators.
    is_sampler_unfinished: bool = False  # It had given its last index, but had yet to be asked for another.
    digests: dict[int, str] = field(default_factory=dict)  # of the first and the next fetch, by their numbers
    rng_at_fetch: dict[int, bytes] = field(default_factory=dict)  # before the latest fetches, in a worker or not
    has_lost_draws: bool = False  # Some of those states could not be read.


@dataclass
class Record:
    """All that one rank adds to a checkpoint."""

    rank: int
    world_size: int
    command: str  # a digest of the script's arguments
    seed: int | None  # torch's, as the script first called `prepare`; None if the script had not chosen it
    step: int
    accumulation: int
    lost_backwards: int  # since the last optimizer step; no checkpoint holds their gradients
    loaders: list[SavedLoader]
    gradient_orders: list[list[int] | None]  # for each prepared model, if DDP on three or more ranks wraps it
    schedulers: list[dict[str, Any]]  # those that the checkpoint does not hold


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
    """Returns the record for `rank`, and that of the lowest rank in the folder.

    The lowest rank's stands in for a missing one, since many scripts save on the main rank alone.
    """
    files = {checkpoint_files.number_in(it.name) or 0: it for it in folder.iterdir() if _is_rng_file(it)}
    lowest = read(files[min(files)]) if files else None
    own = read(files[rank]) if rank in files and rank != min(files) else None
    return own or lowest, lowest


def _is_rng_file(path: Path) -> bool:
    return checkpoint_files.is_rng_state(path.name)
