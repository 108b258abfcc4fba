"""Makes a rescue add a checkpoint. It saves at a moment that the script's author never chose, so it destroys none.

| The rescue's save is about to      | With no doubt about its state     | With a doubt                          |
|------------------------------------|-----------------------------------|---------------------------------------|
| delete a numbered checkpoint       | only an earlier rescue's goes     | it stays                              |
| save over a checkpoint             | the old files are kept aside      | the new ones go aside, and it ends    |
| delete or replace one in other ways| a folder is moved aside           | it ends                               |

Only the rescue's own thread is affected, and only until its save has ended.
"""

import contextlib
import functools
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface
from ..patching.call import Call
from ..patching.temporary import replaced_here
from ..report.text import digest
from ..runtime import state
from ..runtime.between_features import RescueStatus
from ..runtime.records import RescueSave
from ..shutdown.rescues import SaveEnded
from ..store import keys
from ..store.client import StoreLost
from ..system import atomic, signals
from . import aside, listing, record, running, torn
from .backup import PREFIX

_ENDS_IN_A_NUMBER = re.compile(r"(^|[-_.])\d+(\.[a-z]+)?$")


@dataclass
class _Rescue:
    """The rescue's save that is under way in this process, if there is one."""

    save: RescueSave | None = None
    thread: int = 0
    # Maps each path that the rescue writes, and so may do anything to, to that path's version before the rescue.
    targets: dict[Path, bytes] = field(default_factory=dict)


def on_rescue_save(save: RescueSave, until_saved: ExitStack) -> None:
    own = state.current[_Rescue] = _Rescue(save, threading.get_ident())
    until_saved.callback(_end, own)
    for module, name in ((shutil, "rmtree"), (os, "remove"), (os, "unlink")):
        until_saved.enter_context(replaced_here(module, name, _delete))
    for name in ("rename", "replace"):
        until_saved.enter_context(replaced_here(os, name, _rename))
    until_saved.enter_context(replaced_here(sys.modules["torch"], "save", _torch_save))
    _watch_opens()


def _end(own: _Rescue) -> None:
    own.save = None
    for target, version_before in own.targets.items():
        record.mark_as_rescued(target, version_before)


def _save_on_this_thread() -> RescueSave | None:
    return own.save if (own := state.current[_Rescue]).thread == threading.get_ident() else None


def _is_ours(path: Path) -> bool:
    return any(part.startswith((aside.NAME, f".{aside.NAME}", PREFIX)) for part in path.parts)


def _earlier_checkpoint(given: Any) -> Path | None:
    """Returns the real path if it holds a checkpoint, a model or tensors from before this rescue."""
    if not isinstance(given, str | os.PathLike):
        return None
    path = Path(os.path.realpath(given))
    if _is_ours(path) or any(map(path.is_relative_to, state.current[_Rescue].targets)):
        return None
    if path.is_file():
        return path if path.stat().st_size and checkpoint_files.may_hold_state(path.name) else None
    holds_weights = torn.has_marker(path) or any(map(checkpoint_files.may_hold_weights, listing.names_in(path)))
    return path if holds_weights and not torn.damage_of(path) else None


# Deleting.


def keeps(given: Any) -> bool:
    """Whether a rescue on this thread must leave that path, which a rotation has chosen to delete."""
    if not (save := _save_on_this_thread()) or not (path := _earlier_checkpoint(given)):
        return False
    names = [each.name for each in (path, *path.parents[: path.is_file()])]
    is_numbered = any(listing.is_named_by_step(name) or _ENDS_IN_A_NUMBER.search(name) for name in names)
    return is_numbered and (bool(save.doubts) or not record.is_rescued(path))


def _delete(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is not None or os.path.islink(path) or not (found := _earlier_checkpoint(path)):
        return original(path, *args, **kwargs)
    if keeps(found):
        return None
    _end_if_in_doubt(found)  # It has no number, so the script is making way for the new one.
    if found.is_dir() and (place := place_for_old_copy(found)):
        with signals.suppress(OSError):
            aside.make_home(place)
            original(place, ignore_errors=True)
            return atomic.rename(found, place)
    return original(path, *args, **kwargs)


# Replacing.


def _end_if_in_doubt(checkpoint: Path | None) -> None:
    if checkpoint and (save := _save_on_this_thread()) and save.doubts:
        save.spared = str(checkpoint)
        raise SaveEnded


def _rename(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    if not kwargs and not os.path.islink(dst):
        _end_if_in_doubt(_earlier_checkpoint(dst))
    original(src, dst, **kwargs)
    if (
        not kwargs
        and isinstance(src, str | os.PathLike)
        and Path(os.path.realpath(src)) in state.current[_Rescue].targets
    ):
        _note_target(dst, is_written=True)


def _torch_save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    before_write(f)
    original(obj, f, *args, **kwargs)


def before_write(file: Any) -> None:
    """Called before a writer of tensors opens that file. Raises SaveEnded if a rescue must not replace it."""
    if _save_on_this_thread() and isinstance(file, str | os.PathLike):
        _end_if_in_doubt(_earlier_checkpoint(file))
        _note_target(file)


@functools.cache
def _watch_opens() -> None:
    """An audit hook sees every way to open a file from Python. It cannot be removed, and is idle outside a rescue."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not (save := _save_on_this_thread()) or not isinstance(arguments[0], str | os.PathLike):
            return
        if not arguments[2] & (os.O_WRONLY | os.O_RDWR) or arguments[2] & os.O_APPEND:
            return
        if checkpoint_files.may_hold_state((file := Path(os.fsdecode(arguments[0]))).name) and not _is_ours(file):
            before_write(file)
        elif save.doubts and file.is_file() and torn.has_marker(file.parent):  # It may say which step that holds.
            _end_if_in_doubt(_earlier_checkpoint(file.parent))

    sys.addaudithook(hook)


def _note_target(given: str | os.PathLike[str], is_written: bool = False) -> None:
    own, path = state.current[_Rescue], Path(os.path.realpath(given))
    if own.save and not any(map(path.is_relative_to, own.targets)):
        own.targets[path] = b"" if is_written else record.version_of(path)
        own.save.paths.append(os.path.abspath(given))


def before_save(call: Call, path: Path, make_call: Callable[[], object]) -> None:
    """Called before upstream saves to that path. Raises SaveEnded if a rescue must not replace what is there.

    The rest of the script's save must not run then: it might label the old checkpoint with the new step.
    """
    if not (save := _save_on_this_thread()):
        return
    if save.doubts and _is_occupied(call, path):
        save.spared, real = os.path.abspath(path), Path(os.path.realpath(path))
        save.is_spared_ours = save.spared in state.current[running.SavedPaths]
        if "output_dir" in call.hook.parameters and not call.args[0].project_configuration.automatic_checkpoint_naming:
            place = aside.place_for(real, listing.last_change([real]), size=None)
            aside.make_home(place)
            call.replace_argument("output_dir", str(place.with_name(f"rescued-{place.name}")))
            make_call()
        raise SaveEnded
    _note_target(path)


def _is_occupied(call: Call, path: Path) -> bool:
    """The first rank to come decides for all, since a later one would find that rank's new files."""
    is_occupied = _earlier_checkpoint(path) is not None
    if "output_dir" in call.hook.parameters:  # Without the RNG file, the weights are those of a torn checkpoint.
        is_occupied &= torn.has_marker(path)
    elif huggingface.is_trainers_save(call.hook.original):  # A rank may have died before it wrote its own file.
        size = member.world_size if (member := state.current.membership) else 1
        names = [checkpoint_files.rng_state_name(".pth", rank, size) for rank in range(size)]
        needs_rng = not (call.args[0].args.save_only_model or call.args[0].args.save_on_each_node)
        is_occupied &= torn.has_marker(path) and not torn.damage_of(path, rng_files=names * needs_rng)
    with contextlib.suppress(StoreLost):
        if not state.current[RescueStatus].is_saving_alone and (job := state.current.job) and (store := job.store):
            return store.swap(keys.IS_OCCUPIED.format(digest(str(path))), None, str(is_occupied)) == "True"
    return is_occupied


# The copy of a regular checkpoint that a rescue has replaced.


def _place_of_old_copy(target: Path) -> Path:
    return aside.home_for(target, size=None) / f"before-rescue-{digest(str(target))[:8]}-{target.name}"[:200]


def place_for_old_copy(target: Path) -> Path | None:
    """Returns where the files go that a save to that target replaces, or None if they may be deleted."""
    return _place_of_old_copy(target) if _save_on_this_thread() and not record.is_rescued(target) else None


def after_save(target: Path) -> None:
    """Deletes that copy once the script has saved a regular checkpoint there again."""
    if not _save_on_this_thread() and (place := _place_of_old_copy(target)).is_dir():
        shutil.rmtree(place, ignore_errors=True)
        with signals.suppress(OSError):
            place.parent.rmdir()
