"""Learns how a script names its checkpoints from its calls of `save_state`, so that a rescue can use the same names.

That works with automatic checkpoint naming, or if the last number in each name has been the optimizer's step count.
"""

import contextlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..compat import checkpoint_files, huggingface
from ..log import say
from ..patching.call import Call
from ..runtime import state
from ..runtime.between_features import LoadedStep
from ..store import keys
from ..store.client import StoreLost

_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)", re.DOTALL)
_NEEDS_ON_RESCUE = "Register its save with safe_accelerate.on_rescue(save)."
NOT_KNOWN_YET = "the script has not yet saved a checkpoint whose name a rescue could follow"


class Naming(NamedTuple):
    """How a loop calls `save_state`."""

    before: str | None  # the path up to its number; None if naming is automatic
    after: str = ""
    digits: int = 0  # the width to which the number is padded with zeros
    options: dict[str, Any] = {}  # noqa: RUF012  (It is never changed.)

    def path_at(self, step: int) -> str | None:
        return self.before and f"{self.before}{step:0{self.digits}}{self.after}"


@dataclass
class OwnSaves:
    """What this rank has seen of the script's saves and loads."""

    naming: Naming | None = None
    refused: set[tuple[str, str]] = field(default_factory=set)  # the patterns whose number was not the step
    steps_before: int | None = 0  # the job's steps before this process's first; None if unknown
    has_called: bool = False
    is_ruled_out: bool = False
    has_said: bool = False
    to_look_at: tuple[Path, set[str]] | None = None  # a checkpoint to inspect, and the names that save hooks may own


def _split(path: Any) -> tuple[str, str, str] | None:
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
    return (os.path.join(folder, found[1]), found[2], found[3]) if (found := _LAST_NUMBER.fullmatch(name)) else None


def _naming(before: str, number: str, after: str, options: dict[str, Any]) -> Naming:
    return Naming(before, after, len(number) * number.startswith("0"), options)


def note_save(call: Call, folder: Path) -> None:
    """Learns the naming from a call of `save_state` that the script has just made."""
    own, accelerator = state.current[OwnSaves], call.args[0]
    options = {name: value for name, value in call.kwargs.items() if name != "output_dir"}
    of_hooks = set(os.listdir(folder) if huggingface.save_hooks(accelerator) else ())
    own.has_called, own.to_look_at = True, (folder, of_hooks)
    if not state.current.steps or not all(isinstance(each, bool | int | str | None) for each in options.values()):
        return None
    if accelerator.project_configuration.automatic_checkpoint_naming:
        return _learn(Naming(None, options=options))
    parts = _split(folder)
    if parts and own.steps_before is not None and int(parts[1]) == own.steps_before + state.current.steps:
        return None if parts[::2] in own.refused else _learn(_naming(*parts, options))
    if parts:
        own.refused.add(parts[::2])
    if parts and own.naming and (own.naming.before, own.naming.after) == parts[::2]:
        _learn(None)
    return None if own.naming else _say_once(f"the name {folder.name} does not hold the optimizer's step")


def note_load(accelerator: Any, folder: Path) -> None:
    """Learns the naming from the checkpoint being resumed, since the job may fail again before its first save."""
    own, parts, loaded = state.current[OwnSaves], _split(folder), state.current[LoadedStep]
    if state.current.steps:
        return
    own.steps_before = loaded.step if loaded.step is not None else int(parts[1]) if parts else None
    # Save hooks write their own folders. The script may have added any other unknown entry after `save_state`.
    has_hooks = bool(huggingface.save_hooks(accelerator))
    if not all(_is_upstreams(each) or (has_hooks and each.is_dir()) for each in folder.iterdir()):
        return
    if accelerator.project_configuration.automatic_checkpoint_naming:
        own.naming = Naming(None)
    elif parts and int(parts[1]) == loaded.step and loaded.is_same_command:  # Other arguments may mean another run.
        own.naming = _naming(*parts, {})


def _is_upstreams(path: Path) -> bool:
    return checkpoint_files.is_upstreams(path.name) or (path.is_dir() and checkpoint_files.is_shards_folder(path.name))


def look_for_additions() -> None:
    """Discards the naming for good if the script has added files to its latest checkpoint after `save_state`.

    The script may need those files to resume, and a rescue would not write them. Each checkpoint is inspected once, at
    the next backward pass or when a rescue asks for the naming. Only the main rank acts on the result.
    """
    own = state.current[OwnSaves]
    if own.to_look_at:
        (folder, names), own.to_look_at = own.to_look_at, None
        with contextlib.suppress(OSError):
            added = sorted(it.name for it in folder.iterdir() if it.name not in names and not _is_upstreams(it))
            if added and state.current.membership and not state.current.membership.rank:
                own.is_ruled_out = True
                _learn(None)
                _say_once(f"the script adds {added[0]} to {folder.name} after save_state")


def _learn(naming: Naming | None) -> None:
    """Stores the naming. The main rank also puts it in the job's store, since many scripts save only on that rank."""
    own, job = state.current[OwnSaves], state.current.job
    own.naming = None if own.is_ruled_out else naming
    if job and not job.rank and job.store:
        with job.tolerating_loss():
            job.store.set(keys.NAMING, json.dumps(own.naming))


def _say_once(why: str) -> None:
    own, member = state.current[OwnSaves], state.current.membership
    if not own.has_said and not (member and member.rank):
        say(f"RESCUE is on, but a rescue cannot save as this script does: {why}. {_NEEDS_ON_RESCUE}")
    own.has_said = True


def naming() -> Naming | None:
    """Returns how the main rank names its checkpoints, or None if that is not known."""
    job = state.current.job
    look_for_additions()
    with contextlib.suppress(StoreLost):
        if job and job.rank and job.store and (text := job.store.get(keys.NAMING)):
            return (found := json.loads(text)) and Naming(*found)
    return state.current[OwnSaves].naming


def why_not() -> str:
    return f"{NOT_KNOWN_YET}. {_NEEDS_ON_RESCUE.rstrip('.')}"


def save(accelerator: Any, found: Naming, steps: int) -> None:
    """Calls `save_state` with the path and options that the script would use after `steps` steps in this process."""
    # A save hook that this rank has never run may work only on the main rank.
    is_safe = state.current[OwnSaves].has_called or not huggingface.save_hooks(accelerator)
    needs_all = found.before is None or accelerator.distributed_type in ("FSDP", "DEEPSPEED")
    if accelerator.is_main_process or is_safe or needs_all:
        accelerator.save_state(found.path_at((state.current[OwnSaves].steps_before or 0) + steps), **found.options)
