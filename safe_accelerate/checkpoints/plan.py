"""Describes what one of upstream's save calls will write on this rank, and what is already there."""

import functools
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from ..compat import checkpoint_files
from ..runtime import state
from ..system import processes
from . import journal, listing, torn
from .journal import Entry
from .listing import THE_FILE, Listing


@dataclass
class Plan:
    """Describes one save of a checkpoint, a model or a single file."""

    path: Path  # as the script has given it
    is_writer: bool  # this rank writes the weights to its disk
    is_file: bool = False
    # The rest is for checkpoints.
    essential: list[str] = field(default_factory=list)  # the files without which the checkpoint cannot be loaded
    rng_file_of: Callable[[int], str] | None = None  # returns the name of a rank's RNG file
    rank: int = 0
    all_call: bool = False  # upstream has every rank make the call
    on_each_node: bool = False
    keeps_one: bool = False  # upstream's rotation may leave no other checkpoint
    is_numbered: bool = False  # upstream names the checkpoint, and refuses to save over it
    least_bytes: Callable[[], int] = int

    @functools.cached_property
    def target(self) -> Path:
        return Path(os.path.realpath(self.path))

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.essential)

    def list_target(self) -> Listing:
        """Lists the target's existing files that this kind of save may write or delete."""
        if self.is_file:
            version = listing.version_of(self.target)
            return Listing({THE_FILE: version} if version else {}, {})
        if self.is_checkpoint:
            return listing.of(self.target)
        files = listing.of(self.target, with_subfolders=False).files
        return Listing({name: each for name, each in files.items() if checkpoint_files.may_belong_to_a_model(name)}, {})

    def journal_entry(self, before: Listing, expected_ranks: Collection[int]) -> Entry:
        script = state.current[journal.Script]
        times = [each.mtime_ns for name, each in before.files.items() if checkpoint_files.is_main_file(name)]
        return Entry(
            target=str(self.target),
            is_writer=self.is_writer,
            essential=self.essential if self.is_writer else [],
            rng_files=self._rng_files(expected_ranks),
            has_other_files=not all(map(checkpoint_files.is_upstreams, listing.names_in(self.target))),
            old_mtime_ns=max(times, default=0),
            on_each_node=self.on_each_node and state.current.job is not None,
            script=script.name,
            command=script.command,
            machine=processes.pid_namespace(),
            pid=os.getpid(),
            started=processes.start_time(os.getpid()),
        )

    def _rng_files(self, expected_ranks: Collection[int]) -> list[str]:
        """Returns this rank's RNG file, followed by those of the expected ranks that share this disk.

        The previous checkpoint shows which ranks share it.
        """
        if not self.rng_file_of:
            return []
        folders = (self.target, *listing.older_than(self.target)) if expected_ranks else ()
        earlier = next((listing.names_in(each) for each in folders if torn.has_marker(each)), [])
        return [self.rng_file_of(self.rank), *sorted(set(map(self.rng_file_of, expected_ranks)).intersection(earlier))]
