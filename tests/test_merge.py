"""Saving over a folder, and clearing debris, on real files in this process."""

import itertools
import os
import subprocess
import sys
import time

import pytest

from safe_accelerate.checkpoints import debris, merge
from safe_accelerate.system import atomic

OLD = {"model": "old", "sub/shard": "old", "stale": "old", "notes": "mine"}
NEW = {"model": "new", "sub/shard": "new", "added": "new", "notes": "mine"}


class Killed(BaseException):
    pass


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)


def read(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def name_of_a_dead_process():
    (process := subprocess.Popen([sys.executable, "-S", "-c", ""])).wait()
    return debris.new_name("latest").replace(f"-{os.getpid()}-", f"-{process.pid}-")


def merge_killed_at(number, folder, monkeypatch):
    """Returns whether it was killed."""
    target, root, calls = folder / "latest", folder / name_of_a_dead_process(), itertools.count()
    write(target, OLD)
    root.mkdir()
    linked = merge.link_files(target, root / "staged", 100)
    write(root / "staged", {name: text for name, text in NEW.items() if text == "new"})
    (root / "staged/stale").unlink()

    def counted(function):
        def wrapper(*args, **kwargs):
            if next(calls) == number:
                raise Killed
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "link", "unlink", "fsync"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            merge.merge(root / "staged", target, linked, root / debris.JOURNAL)
        except Killed:
            return True
    return False


@pytest.mark.parametrize("can_exchange", [True, False], ids=["local disk", "as on NFS"])
def test_a_merge_that_is_killed_anywhere_gives_the_old_files_or_the_new(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "exchange", lambda *_: False)
    was_mixed = False
    for number in itertools.count():
        was_killed = merge_killed_at(number, folder := tmp_path / str(number), monkeypatch)
        was_mixed |= read(folder / "latest") not in (OLD, NEW)
        debris.clear(folder, "latest")
        assert read(folder / "latest") in ((OLD, NEW) if was_killed else (NEW,))
        assert os.listdir(folder) == ["latest"]
        if not was_killed:
            break
    assert was_mixed != can_exchange


def test_a_journal_does_not_undo_what_was_saved_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "exchange", lambda *_: False)
    for number in itertools.count():
        folder = tmp_path / str(number)
        assert merge_killed_at(number, folder, monkeypatch)
        if any(folder.glob(f".*/{debris.JOURNAL}")):
            break
    time.sleep(0.02)  # a file system's clock is coarse
    write(folder / "latest", later := dict.fromkeys(OLD | NEW, "later"))
    debris.clear(folder, "latest")
    assert read(folder / "latest") == later


def test_a_file_that_comes_just_before_the_exchange_is_kept(tmp_path, monkeypatch):
    exchange, late = atomic.exchange, {"notes": "rewritten", "late": "mine"}
    monkeypatch.setattr(atomic, "exchange", lambda staged, target: write(target, late) or exchange(staged, target))
    merge_killed_at(None, tmp_path, monkeypatch)
    assert read(tmp_path / "latest") == NEW | late


def test_only_the_debris_of_ended_saves_is_cleared(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(debris, "_host", lambda: "0" * 8)
        patch.setattr(debris, "_launch", lambda: "0" * 8)
        same_save, other_save = debris.new_name("latest"), debris.new_name("best")
    kept = {debris.new_name("latest"), ".unfinished-save-of-mine", "tmp-checkpoint-5", name_of_a_dead_process() + "x"}
    for name in (*kept, name_of_a_dead_process(), same_save, other_save):
        write(tmp_path / name, OLD)
    for seconds, of_other_hosts in ((0, {same_save, other_save}), (60, {other_save}), (4000, set())):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda later=time.time() + seconds: later)  # noqa: B008
            debris.clear(tmp_path, "latest")
        assert set(os.listdir(tmp_path)) == kept | of_other_hosts


def test_a_large_folder_is_not_linked_file_by_file(tmp_path):
    write(tmp_path / "out", {"model": ""} | {f"images/{number}": "" for number in range(50)})
    assert merge.link_files(tmp_path / "out", tmp_path / "staged", 20).keys() == {"model", "images"}
    write(tmp_path / "out/images", {"model": ""})
    assert merge.link_files(tmp_path / "out/images", tmp_path / "again", 20).keys() == {"model"}
