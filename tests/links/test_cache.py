import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from safe_accelerate.links import cache
from safe_accelerate.links.cache import CachedResult

KEY = "0123456789abcdef"
SAMPLE = Path(__file__).with_name("stored") / f"link-{KEY}.json"
REPAIR = CachedResult({"NCCL_P2P_DISABLE": "1"}, "all_gather of 4 B did not finish in 30 s")
DAY = 86400


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "safe_accelerate").mkdir()
    return tmp_path / "safe_accelerate" / SAMPLE.name


def test_a_file_of_version_1_still_opens(file, monkeypatch):
    shutil.copy(SAMPLE, file)
    monkeypatch.setattr(time, "time", lambda: json.loads(SAMPLE.read_text())["time"] + 60)
    assert cache.load(KEY) == REPAIR


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"version": 1',
        b"\xff\x00\xfe",
        b"[]",
        b"[" * 50_000,
        b" " * 2**17,
        {"version": 2},
        {"key": "other"},
        {"cure": [1]},
        {"cure": {"A": 1}},
        {"time": "x"},
        {"time": 10**400},
    ],
    ids=lambda damage: repr(damage)[:20],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(file, damage):
    cache.save(KEY, REPAIR)
    file.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(json.loads(file.read_text()) | damage).encode()
    )
    assert cache.load(KEY) is None
    cache.save(KEY, REPAIR)
    assert cache.load(KEY) == REPAIR


@pytest.mark.parametrize(
    ("verdict", "days", "holds"), [(REPAIR, 2, False), (CachedResult({}), 2, True), (CachedResult({}), 8, False)]
)
def test_a_repair_goes_stale_sooner_than_a_pass(file, monkeypatch, verdict, days, holds):
    cache.save(KEY, verdict)
    later = time.time() + days * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert (cache.load(KEY) == verdict) is holds


@pytest.mark.parametrize("obstacle", [os.mkfifo, os.mkdir])
def test_something_else_in_the_files_place_is_a_miss(file, obstacle):
    obstacle(file)
    assert cache.load(KEY) is None
    cache.save(KEY, REPAIR)
    assert list(file.parent.iterdir()) == [file]


def test_a_folder_that_cannot_be_made_is_no_error(file):
    file.parent.rmdir()
    file.parent.touch()
    cache.save(KEY, REPAIR)
    cache.drop(KEY)
    assert cache.load(KEY) is None


def test_old_files_are_cleared_away(file):
    cache.save("old", REPAIR)
    os.utime(file.with_name("link-old.json"), (0, 0))
    cache.save(KEY, REPAIR)
    assert list(file.parent.iterdir()) == [file]


def test_a_reader_never_sees_half_a_file(file):
    def write_and_read(_):
        cache.save(KEY, REPAIR)
        return cache.load(KEY)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, range(200))) == [REPAIR] * 200
