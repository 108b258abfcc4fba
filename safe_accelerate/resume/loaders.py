"""Describes a loader, and reads and sets the random state that decides its order."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import IterableDataset

from ..compat import data_loader, huggingface
from ..runtime import state
from ..tensors import rng
from .record import Setup, Snapshot

Generators = dict[str, torch.Generator]  # by role
SAMPLERS_GENERATOR = "sampler 0"  # the role of the innermost sampler's generator
_PLAIN = (bool, int, float, str)
_DIFFER_BY_JOB = ("rank", "num_replicas", "batch_size")


class Originals(WeakKeyDictionary[Any, Any]):
    """Maps each loader that `skip_first_batches` has made to the loader that it was made from."""


def original_of(loader: Any) -> Any:
    return state.current[Originals].get(loader, loader)


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def chosen_seed(seed: int) -> int | None:
    """Returns the seed if the script seems to have chosen it, or else None.

    Scripts choose 32-bit seeds, since NumPy accepts no larger ones. torch's automatic seeds have 64 bits.
    """
    return seed if 0 <= seed < 2**32 else None


def samplers_of(source: Any) -> list[Any]:
    """Returns the distinct samplers of a loader or its iterator, innermost first."""
    return list({id(each): each for each in reversed(data_loader.samplers_of(source))}.values())


def seedable_sampler(loader: Any) -> Any:
    return next(filter(huggingface.is_seedable, samplers_of(loader)), None)


def sampler_generators(source: Any) -> Generators:
    """Returns the generators of the samplers of a loader or its iterator.

    The generator of accelerate's seedable sampler is left out, because that sampler reseeds it in each epoch.
    """
    owners = {f"sampler {number}": it for number, it in enumerate(samplers_of(source))}
    return _generators({role: it for role, it in owners.items() if not huggingface.is_seedable(it)})


def generators_of(loader: Any) -> Generators:
    return _generators({"loader": loader, "dataset": huggingface.own_dataset(loader)}) | sampler_generators(loader)


def _generators(owners: dict[str, Any]) -> Generators:
    found = {role: getattr(owner, "generator", None) for role, owner in owners.items()}
    return {role: each for role, each in found.items() if isinstance(each, torch.Generator)}


def states_of(generators: Generators) -> dict[str, bytes]:
    return {role: each.get_state().numpy().tobytes() for role, each in generators.items()}


def set_states(generators: Generators, states: dict[str, bytes]) -> None:
    for role in generators.keys() & states.keys():
        generators[role].set_state(rng.as_tensor(states[role]))


def snapshot(generators: Generators) -> Snapshot:
    return Snapshot(rng.take(), states_of(generators))


def epoch_of(loader: Any) -> int:
    """Returns the epoch that a prepared loader passes to its sampler's `set_epoch`, or 0 for any other loader."""
    return int(vars(loader).get("iteration", 0))


def depends_on_the_epoch(loader: Any) -> bool:
    return any(hasattr(each, "set_epoch") for each in [huggingface.own_dataset(loader), *samplers_of(loader)])


def setup_of(loader: Any) -> Setup:
    """Describes a loader as its epoch begins."""
    samplers, is_prepared = samplers_of(loader), huggingface.is_prepared_loader(loader)
    length = None if is_stream(loader) else data_loader.length_of(loader.dataset)
    kind = " ".join(["prepared" if is_prepared else "plain", str(length), *(type(it).__name__ for it in samplers)])
    seeds = {role: chosen_seed(each.initial_seed()) for role, each in generators_of(loader).items()}
    if (seedable := seedable_sampler(loader)) is not None:
        # The loader's generator may be the one that this sampler seeds anew in each epoch.
        seeds = {"seedable": chosen_seed(seedable.initial_seed)}
    attributes = {
        f"{type(each).__name__}.{name}": value
        for each in samplers
        if not huggingface.is_seedable(each)
        for name, value in getattr(each, "__dict__", {}).items()
        if type(value) in _PLAIN and name not in _DIFFER_BY_JOB
        if not (name == "epoch" and is_prepared and hasattr(each, "set_epoch"))  # accelerate sets `epoch`.
    }
    return Setup(kind, seeds, attributes, _samples_per_batch(loader), loader.num_workers)


def _samples_per_batch(loader: Any) -> int | None:
    sizes = (getattr(each, "batch_size", None) for each in [*samplers_of(loader), loader])
    size = next((each for each in sizes if isinstance(each, int)), None)
    return size and size * huggingface.batches_per_global_batch(loader)


def is_skip_known(loader: Any) -> bool:
    """Returns whether the loader itself is going to skip batches. A script's `continue` cannot be foreseen."""
    skips = data_loader.fetches_skipped, data_loader.position_to_restore, huggingface.batches_dropped
    return any(count(loader) for count in skips)


def takes_each_sample_once(loader: Any) -> bool:
    """Returns whether the loader shuffles without replacement, so that no sample repeats within an epoch."""
    return (sampler := data_loader.shuffling_sampler(loader)) is not None and not getattr(sampler, "replacement", False)


def set_epoch(loader: Any, epoch: int) -> None:
    """Sets the epoch on a prepared loader, its original and its seedable sampler. Call this before iterating."""
    loader.iteration = original_of(loader).iteration = epoch
    if (
        seedable := seedable_sampler(loader)
    ) is not None:  # A `skip_first_batches` copy may not pass the epoch to its sampler.
        seedable.set_epoch(epoch)
