"""Undoes the draw of a seed for an iterator that a job which never stopped would not have had to make.

torch draws a seed for each new iterator, from the loader's generator or else from the global one. A resumed job makes
more of them: its persistent workers have to start again, and a stateful loader makes one for the state that it loads.
"""

from typing import Any

from ..compat import data_loader
from ..runtime.epochs import EpochWatcher
from ..tensors import rng
from . import loaders


class ExtraSeed(EpochWatcher):
    """Remembers a loader's random state as its epoch begins, and puts it back before the sampler is first asked."""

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
    """Has a stateful loader make that iterator now, and without a trace, unless its state lies inside an epoch."""
    if data_loader.has_state_to_restore(loader) and not data_loader.position_to_restore(loader):
        seed = ExtraSeed(loader)
        data_loader.restore_pending_state(loader)
        seed.undo()
