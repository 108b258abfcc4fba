"""This rank's membership of one process group, and its connection to the others."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator

from ..diagnosis.snapshot import Snapshot
from ..diagnosis.wording import digest
from . import directory
from .board import Board, Handshake
from .groups import Groups
from .meeting import Meeting
from .store import Store, StoreLost, TcpStore

_RETRY_SECONDS = 5.0
_CLOSING_SECONDS = 2.0


class Job:
    def __init__(self, meeting: Meeting) -> None:
        self.meeting = meeting
        self.rank = meeting.rank
        self.world_size = meeting.world_size
        self.groups = Groups()
        self.board: Board | None = None  # while the store answers
        self.joined = threading.Event()
        self.started = time.monotonic()
        self.lost: StoreLost | None = None  # why the store stopped answering, after this rank had joined
        self.hosts_last_words: Snapshot | None = None  # rank 0's, when it takes the store with it
        self.expecting_ranks = True
        self.left = False
        self.made_by_accelerate = False
        self.why_shapes_unchecked: str | None = None
        self._occasions: Counter[str] = Counter()
        self._attempt: str | None = None
        self._store: Store | None = None
        self._handshake = Handshake(self.rank, self.world_size)
        self._next_try = self._lost_at = 0.0
        self._connector: int | None = None  # the one thread that may change the connection
        self._listing = directory.list_job(meeting.address) if meeting.address else None

    @property
    def launch(self) -> str:
        """The same on all ranks, and different after a restart."""
        return self._attempt or launch_from_environment()

    def nth(self, occasion: str) -> int:
        """Counts an occasion that comes equally often on all ranks, so that they can name it alike."""
        self._occasions[occasion] += 1
        return self._occasions[occasion]

    def connect(self) -> None:
        """One step towards having a board. Only the watchdog calls this, as it may block on DNS."""
        self._connector = threading.get_ident()
        with self.tolerating_loss():
            if self.board is None and time.monotonic() >= self._next_try:
                self._store = self._store or self.meeting.connect()
                self.board = self._rejoin(self._store) if self._attempt else self._handshake.try_to_join(self._store)
                if self.board:
                    self._attempt, self.lost = self.board.attempt, None
            if self.board:
                self.expecting_ranks = self._handshake.answer_knocks(self.board)

    def _rejoin(self, store: Store) -> Board:
        board = Board(store, str(self._attempt), self.world_size)
        if board.get(f"seat/{self.rank}") is None:
            raise StoreLost("another store has taken its place", refused=True)
        return board

    def board_once_joined(self, seconds: float = 2.0) -> Board | None:
        """Waits only while the job is younger than `seconds`, so a peer that runs without us costs that once."""
        self.joined.wait(self.started + seconds - time.monotonic())
        return self.board

    @property
    def host_is_silent(self) -> bool:
        """Rank 0 has the store and does not answer, as when it is suspended."""
        return bool(self.lost and not self.lost.refused and self.meeting.hosted_by_rank_0 and self.rank)

    @contextlib.contextmanager
    def patient_board(self, seconds: float) -> Iterator[Board]:
        """On a connection of its own, which waits this long for each answer."""
        assert self.meeting.address
        with contextlib.closing(TcpStore(self.meeting.address, seconds)) as store:
            yield self._rejoin(store)

    @contextlib.contextmanager
    def tolerating_loss(self) -> Iterator[None]:
        """A store that has gone is no fault in itself: it goes with rank 0 at the end of a healthy job."""
        try:
            yield
        except StoreLost as error:
            if threading.get_ident() != self._connector:
                return  # it will meet the same loss at its next request
            if self._attempt:
                now = time.monotonic()
                self._lost_at = self._lost_at if self.lost else now
                self.lost = self.lost if self.lost and self.lost.refused else error
                # A server that is closing may still accept, so keep trying until it is clear whether it has gone.
                in_doubt = not self.lost.refused and now - self._lost_at < _CLOSING_SECONDS
                self._next_try = now + (0 if in_doubt else _RETRY_SECONDS)
            self._disconnect()
            self._handshake.start_over()

    def _disconnect(self) -> None:
        store, self._store, self.board = self._store, None, None
        if store:
            store.close()

    def close(self) -> None:
        """Let go of everything of torch's, so that it is destroyed when it would be without us."""
        self.meeting = self.meeting._replace(store=None)
        self.close_files()

    def close_files(self) -> None:
        self._next_try = float("inf")
        self._disconnect()
        if self._listing:
            self._listing.close()


def launch_from_environment() -> str:
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID")
    step = os.environ.get("SLURM_STEP_ID") or os.getppid()
    return digest([step, *map(os.environ.get, names)])
