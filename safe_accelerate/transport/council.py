"""Ranks that decide together over the store: either all of them learn every answer, or none learns any."""

import contextlib
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from .. import reports
from ..diagnosis.report import Report
from ..diagnosis.wording import runs
from ..watch.activity import CALLBACK_SECONDS
from ..watch.board import Board
from ..watch.rank import raise_on_all_ranks
from ..watch.store import StoreLost
from .waiting import Countdown

ROUND_SECONDS = 30.0  # for members that are known to be on their way
_CALLED_OFF = "called off"


class CalledOff(Exception):
    """A member did not answer, so nothing was decided."""


class Council:
    def __init__(self, board: Board, name: str, rank: int, members: Sequence[int]) -> None:
        self.board = board
        self.rank = rank
        self.members = members
        self._name = name
        self._round = 0

    def key(self, name: str) -> str:
        """On the board; the same on all members until the next round."""
        return f"transport/{self._name}/{self._round}/{name}"

    @contextlib.contextmanager
    def sitting(self) -> Iterator[None]:
        """A member that leaves by an error spares the others their wait."""
        try:
            yield
        except Exception:
            with contextlib.suppress(StoreLost):
                self.board.swap(self.key("result"), None, _CALLED_OFF)
            raise

    def gather(self, value: Any, seconds: float, hopeless: Callable[[int], bool] = lambda _: False) -> dict[int, Any]:
        """Each member's value. Waits `seconds` from the latest answer, or until `hopeless(number of answers)`."""
        board, countdown, pause = self.board, Countdown(seconds), 0.0005
        board.set(self.key(str(self.rank)), json.dumps(value))
        if (heard := board.add(self.key("answers"))) == len(self.members):
            self._publish()
        while True:
            result, answers = board.get_many([self.key("result"), self.key("answers")])
            if result is not None:
                break
            if int(answers or 0) > heard:
                heard = int(answers or 0)
                countdown.restart()
            if countdown.is_over() or hopeless(heard):
                board.swap(self.key("result"), None, _CALLED_OFF)
            time.sleep(pause := min(pause * 1.2, max(0.02, len(self.members) / 4000)))
        if result == _CALLED_OFF:
            raise CalledOff
        self._round += 1
        camps = json.loads(result)
        return {rank: answer for answer, spans in camps for first, last in spans for rank in range(first, last + 1)}

    def stop(self, report: Report) -> NoReturn:
        """The launcher ends all ranks when the first exits, so none raises before the report and callbacks are done."""
        if self.rank == self.members[0]:
            reports.announce(report, logging.ERROR)
        with contextlib.suppress(CalledOff, StoreLost):
            if path := self.gather(report.get("path"), ROUND_SECONDS)[self.members[0]]:
                report["path"] = path
        try:
            raise_on_all_ranks(report, len(self.members))
        finally:
            with contextlib.suppress(CalledOff, StoreLost):
                self.gather(None, CALLBACK_SECONDS + ROUND_SECONDS)

    def _publish(self) -> None:
        """Every member reads this, so equal answers are listed once."""
        keys = [self.key(str(member)) for member in self.members]
        camps: defaultdict[str, list[int]] = defaultdict(list)
        for member, answer in zip(self.members, self.board.get_many(keys), strict=True):
            camps[answer or "null"].append(member)
        result = [(json.loads(answer), runs(members)) for answer, members in camps.items()]
        self.board.swap(self.key("result"), None, json.dumps(result))
        self.board.delete([*keys, self.key("answers")])
