"""Undoes the seed draws of iterators that exist only because the job was resumed.

torch draws a seed for each new iterator, from the loader's generator or else from the global generator. A resumed job
creates extra iterators: persistent workers have to start again, and a stateful loader needs an iterator to load its
state.
"""

from typing import Any

from ..compat import data_loader
from ..runtime.epochs import EpochWatcher
from ..tensors import rng
from . import loaders


class ExtraSeed(EpochWatcher):
    """Saves a loader's random state as its epoch begins, and restores that state before the sampler is first read."""

    def __init__(self, loader: Any) -> None:
        self._generators = loaders.generators_of(loader)
        self._before = loaders.snapshot(self._generators)
        self._is_undone = False

    def undo(self) -> None:
        rng.put(self._before.rng)
        loaders.set_states(self._generators, self._before.generators)

    def before_index(self, iterator: Any) -> None:
        if not self._is_undone:
            self._is_undone = True
            self.undo()


def make_iterator_for_loaded_state(loader: Any) -> None:
    """Makes a stateful loader apply its loaded state now, and undoes the seed draw of the iterator that this creates.

    It does nothing if the state is from the middle of an epoch.
    """
    if data_loader.has_state_to_restore(loader) and not data_loader.position_to_restore(loader):
        seed = ExtraSeed(loader)
        data_loader.restore_pending_state(loader)
        seed.undo()
