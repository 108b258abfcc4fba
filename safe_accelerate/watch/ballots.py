"""Compares a value across ranks through the store. Each rank casts its vote, and the last to do so is the judge."""

import json
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import reports
from ..diagnosis.report import Report
from ..diagnosis.wording import digest
from .board import Board
from .job import Job

_CALLED_OFF, _AGREED = "called off", "agreed"


class Ballot(NamedTuple):
    topic: str
    voters: Sequence[int]
    value: Any  # what is compared, as JSON, or a function that gives None until that is known
    about: dict[str, Any]  # the voter: its host, its line
    judge: Callable[[dict[int, Any], dict[int, dict[str, Any]]], Report | None]  # takes both, by rank
    finding: str = ""  # reports with the same one are announced once

    def once_known(self) -> "Ballot | None":
        value = self.value() if callable(self.value) else self.value
        return None if value is None else self._replace(value=value)


class Outcome(NamedTuple):
    report: Report | None
    heard_by_all: bool = True


queued: deque[tuple[Job, Ballot]] = deque(maxlen=256)


def cast_queued(job: Job) -> None:
    """Votes that nobody waits for are cast by the watchdog, so that no training thread touches the store."""
    while queued and (board := job.board):
        voter, ballot = queued.popleft()
        if voter is not job:
            continue
        if (known := ballot.once_known()) is None:
            queued.appendleft((voter, ballot))
            return
        if outcome := cast(board, job.rank, known):
            announce(board, ballot, outcome.report, logging.WARNING)


def cast(board: Board, rank: int, ballot: Ballot) -> Outcome | None:
    """Returns the outcome to the last voter alone. The store holds each distinct value once."""
    topic, value = f"ballot/{ballot.topic}", json.dumps(ballot.value)
    name = digest(value)
    board.set(f"{topic}/{name}", value)
    board.set(f"{topic}/{rank}", json.dumps([name, ballot.about]))
    if board.add(f"{topic}/votes") != len(ballot.voters):
        return None
    vote_keys = [f"{topic}/{voter}" for voter in ballot.voters]
    votes = dict(zip(ballot.voters, (json.loads(vote or "") for vote in board.get_many(vote_keys)), strict=True))
    names = list({name for name, _ in votes.values()})
    value_keys = [f"{topic}/{name}" for name in names]
    values = dict(zip(names, (json.loads(text or "") for text in board.get_many(value_keys)), strict=True))
    board.delete([*vote_keys, *value_keys, f"{topic}/votes"])
    if len(values) == 1:
        return Outcome(None)
    by_rank = {voter: values[name] for voter, (name, _) in votes.items()}
    return Outcome(ballot.judge(by_rank, {voter: about for voter, (_, about) in votes.items()}))


def announce(board: Board, ballot: Ballot, report: Report | None, level: int) -> None:
    if report and board.is_first(digest(ballot.finding or ballot.topic)):
        reports.announce(report, level)


def cast_and_post(board: Board, rank: int, ballot: Ballot) -> Outcome | None:
    """The judge also posts the outcome for the other voters."""
    if (outcome := cast(board, rank, ballot)) is None:
        return None
    announce(board, ballot, outcome.report, logging.ERROR)
    result = board.swap(
        f"ballot/{ballot.topic}/result", None, json.dumps(outcome.report) if outcome.report else _AGREED
    )
    return Outcome(outcome.report, heard_by_all=result != _CALLED_OFF)


def collect(board: Board, ballot: Ballot) -> Report | None:
    """The posted outcome, if there is one. The last voter to read it clears it away."""
    key = f"ballot/{ballot.topic}/result"
    result = board.get(key)
    if result is not None and board.add(f"{key}/readers") == len(ballot.voters):
        board.delete([key, f"{key}/readers"])
    return None if result in (None, _AGREED, _CALLED_OFF) else Report(json.loads(str(result)))


def cast_and_wait(board: Board, rank: int, ballot: Ballot, keep_waiting: Callable[[], bool]) -> Outcome:
    """Every voter gets the same outcome, unless the wait was called off before the last one came."""
    judged, pause = cast_and_post(board, rank, ballot), 0.0005
    while not judged and board.get(f"ballot/{ballot.topic}/result") is None:
        if not keep_waiting():
            call_off(board, ballot.topic)
        time.sleep(pause := min(pause * 1.3, max(0.05, len(ballot.voters) / 4000)))
    report = collect(board, ballot)
    return judged or Outcome(report)


def call_off(board: Board, topic: str) -> None:
    board.swap(f"ballot/{topic}/result", None, _CALLED_OFF)
