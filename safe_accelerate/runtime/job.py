"""This rank's membership of one default process group, and its connection to the other ranks."""

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from ..store import keys
from ..store.client import Store, StoreLost, TcpStore
from ..store.job_store import Handshake, JobStore
from ..store.rendezvous import Rendezvous
from ..system import processes
from .groups import Groups
from .records import Membership, Wait, launch_from_environment

_RETRY_SECONDS = 5.0
_CLOSING_SECONDS = 2.0
_MOST_LOCAL_RANKS = 64


class Job:
    """This rank in a job of several, from `init_process_group` to `destroy_process_group`."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous, self.rank, self.world_size = rendezvous, rendezvous.rank, rendezvous.world_size
        self.groups = Groups()
        self.store: JobStore | None = None  # while it answers
        self.lost: StoreLost | None = None  # why it stopped answering, after this rank had joined
        self.joined = threading.Event()
        self.id = object()  # identifies this job in a feature's state, without keeping the job alive
        self.started = time.monotonic()
        self.expecting_ranks = True
        self.made_by_accelerate = False
        # By call site: the number of calls, and the positions of the first and the last among all barriers.
        self.barriers: dict[tuple[Any, ...], list[int]] = {}
        self.barrier_count = 0
        self.uncaught_failure: tuple[Wait, int] | None = None  # an error outside any guard, and the collectives so far
        # Tasks that the watchdog thread runs once the store is connected. A task returns False to be retried later.
        self.pending: deque[Callable[[JobStore], bool]] = deque(maxlen=256)
        self._occasions: Counter[str] = Counter()
        self._attempt: str | None = None
        self._client: Store | None = None
        self._handshake = Handshake(self.rank, self.world_size)
        self._next_try = self._lost_at = 0.0
        self._connector: int | None = None  # the one thread that may change the connection
        self._listing = processes.list_job(*rendezvous.address) if rendezvous.address else None

    @property
    def launch(self) -> str:
        """An id that is the same on all ranks, and different after a restart."""
        return self._attempt or launch_from_environment()

    @property
    def membership(self) -> Membership:
        return Membership(self.rank, self.world_size, self.launch, self.rendezvous.address, self._attempt)

    @property
    def nearby_ranks(self) -> range:
        """The ranks that may be on this host."""
        return range(max(self.rank - _MOST_LOCAL_RANKS, 0), min(self.rank + _MOST_LOCAL_RANKS, self.world_size))

    @property
    def has_formed(self) -> bool:
        """Whether all ranks are known to have arrived. NCCL's start-up may return earlier, but gloo's does not."""
        return any(channel.has_connected for channel in self.groups.default)

    def nth(self, occasion: str) -> int:
        """Counts an occasion that occurs equally often on all ranks, and returns its number, from 1."""
        self._occasions[occasion] += 1
        return self._occasions[occasion]

    def connect(self) -> None:
        """Makes one attempt to connect to the store and join the handshake, and on rank 0 answers join requests.

        Only the watchdog thread calls this, on every tick, since it may block on DNS.
        """
        self._connector = threading.get_ident()
        with self.tolerating_loss():
            if self.store is None and time.monotonic() >= self._next_try:
                self._client = client = self._client or self.rendezvous.connect()
                self.store = self._rejoin(client) if self._attempt else self._handshake.try_to_join(client)
                if self.store:
                    self._attempt, self.lost = self.store.attempt, None
            if self.store:
                self.expecting_ranks = self._handshake.answer_join_requests(self.store)

    def _rejoin(self, client: Store) -> JobStore:
        store = JobStore(client, str(self._attempt), self.world_size)
        if store.get(keys.JOINED.format(self.rank)) is None:
            raise StoreLost("another store has taken its place", refused=True)
        return store

    def run_pending(self) -> None:
        """Runs the pending tasks in order, on the watchdog thread, until one asks to be retried."""
        with self.tolerating_loss():
            while self.pending and (store := self.store):
                if not (task := self.pending.popleft())(store):
                    self.pending.appendleft(task)
                    return

    def store_once_joined(self, seconds: float = 2.0) -> JobStore | None:
        """Returns the store, or None if this rank has not joined it.

        It blocks only during the job's first `seconds`, so a peer that has not imported us causes that delay only once.
        """
        self.joined.wait(self.started + seconds - time.monotonic())
        return self.store

    @property
    def is_rank0_silent(self) -> bool:
        """Whether rank 0 hosts the store and does not answer, as when its process is suspended."""
        return bool(self.lost and not self.lost.refused and self.rendezvous.hosted_by_rank_0 and self.rank)

    @contextlib.contextmanager
    def slow_store(self, seconds: float) -> Iterator[JobStore]:
        """Opens a separate connection to the store, which waits `seconds` for each answer. May raise StoreLost."""
        assert self.rendezvous.address
        with contextlib.closing(TcpStore(self.rendezvous.address, seconds)) as client:
            yield self._rejoin(client)

    @contextlib.contextmanager
    def tolerating_loss(self) -> Iterator[None]:
        """Suppresses StoreLost in the block. On the watchdog thread it also disconnects and schedules a retry.

        Losing the store is not a fault in itself: the store goes with rank 0 at the end of a healthy job.
        """
        try:
            yield
        except StoreLost as error:
            if threading.get_ident() != self._connector:
                return  # The watchdog thread will notice the loss at its next request.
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
        client, self._client, self.store = self._client, None, None
        if client:
            client.close()

    def close(self) -> None:
        """Disconnects and drops our reference to torch's store, so that we do not delay its destruction."""
        self.rendezvous = self.rendezvous._replace(store=None)
        self.close_files()

    def close_files(self) -> None:
        """Closes the store connection for good, and the file by which `status` finds this job."""
        self._next_try = math.inf
        self._disconnect()
        if self._listing:
            self._listing.close()
