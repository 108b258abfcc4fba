"""A store and a clock for unit tests, in which nothing waits for real time or a real peer."""

import time

from safe_accelerate.store.client import Store, StoreLost
from safe_accelerate.store.job_store import JobStore
from safe_accelerate.system import clock


class FakeClient(Store):
    """Keeps its keys in a dictionary, and follows TCPStore's rules."""

    def __init__(self):
        self.values, self.is_lost, self.requests = {}, False, 0

    def _ask(self):
        self.requests += 1
        if self.is_lost:
            raise StoreLost("the server has gone")

    def set(self, key, value):
        self._ask()
        self.values[key] = value

    def add(self, key, amount=1):
        self._ask()
        self.values[key] = str(int(self.values.get(key, 0)) + amount)
        return int(self.values[key])

    def delete(self, names):
        self._ask()
        for name in names:
            self.values.pop(name, None)

    def compare_set(self, requests):
        self._ask()
        for key, expected, value in requests:
            if self.values.get(key, "") == expected:
                self.values[key] = value
        return [self.values.get(key, expected) for key, expected, _ in requests]


def fake_store(world_size=3, attempt="first", client=None):
    return JobStore(client or FakeClient(), attempt, world_size)


class FakeTime:
    """Makes `time.sleep` move a clock on at once, and run what is planned for that moment."""

    def __init__(self, monkeypatch):
        self.now, self.planned = 0.0, []
        monkeypatch.setattr(time, "sleep", self.sleep)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(clock.Clock.__init__, "__defaults__", (lambda: self.now,))

    def at(self, moment, action):
        self.planned.append((moment, action))

    def sleep(self, seconds):
        self.now += seconds
        for each in [each for each in self.planned if each[0] <= self.now]:
            self.planned.remove(each)
            each[1]()
