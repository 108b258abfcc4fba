"""Sends each of upstream's ways to save through a staging folder."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface, patch_targets
from ..patching.call import Call
from ..patching.temporary import replaced_here
from . import finite, record, saving
from .staging import Destination, Staging
from .writers import typed_like


def on_save(call: Call) -> None:
    name = call.hook.original.__name__
    argument = {"save_state": "output_dir", "save": "f"}.get(name, "save_directory")
    if name == patch_targets.TRAINER_SAVES.rpartition(".")[2]:
        return _save_trainer(call)
    if name == "save_state" and call.args[0].project_configuration.automatic_checkpoint_naming:
        return _save_numbered(call)
    if not isinstance(path := call.argument(argument), str | os.PathLike) or not os.fspath(path):
        return None
    if moved := saving.inside_running_save(path, is_checkpoint=name == "save_state"):
        return call.replace_argument(argument, moved)
    handler = {"save_state": _save_state, "save": _save_file}.get(name, _save_model)
    return handler(call, Path(path), partial(_with_argument, call, argument))


@contextlib.contextmanager
def _with_argument(call: Call, name: str, staging: Staging) -> Iterator[None]:
    call.replace_argument(name, typed_like(call.argument(name), staging.folder))
    yield


def _save_file(call: Call, path: Path, redirect: saving.Redirect) -> None:
    """A new file replaces nothing, so it is written as upstream writes it."""
    shared = huggingface.shared_state()
    is_writer = not shared.get("local_process_index" if call.argument("save_on_each_node") else "process_index")
    if is_writer and path.is_file() and os.access(path, os.W_OK):
        saving.save(call, Destination(path, is_file=True), redirect)
    else:
        saving.in_place(call, path)


def _save_model(call: Call, path: Path, redirect: saving.Redirect) -> None:
    """Each rank commits its own files, unless the model is sharded."""
    is_sharded = call.argument("distributed_checkpoint") or huggingface.is_sharded_by_transformers(call.args[0])
    is_writer = is_sharded or call.argument("is_main_process") is not False
    # The files must be in place before an upload, which may fail.
    if is_writer and not call.argument("push_to_hub") and path.is_dir() and os.listdir(path):
        ranks = huggingface.world_size() if is_sharded else 1
        saving.save(call, Destination(path, is_model=True), redirect, ranks, all_call=True)
    else:
        saving.in_place(call, path)


def _save_state(call: Call, path: Path, redirect: saving.Redirect, destination: Destination | None = None) -> None:
    accelerator = call.args[0]
    if path.is_file() or not huggingface.saves_before_returning(accelerator):
        return saving.in_place(call, path)

    @contextlib.contextmanager
    def recording(staging: Staging) -> Iterator[None]:
        with redirect(staging):
            yield
        record.write(staging.folder, accelerator)

    all_call = destination is not None or accelerator.distributed_type in ("FSDP", "DEEPSPEED")
    if saving.save(call, destination or Destination(path), recording, accelerator.num_processes, all_call):
        finite.note_save(path, is_numbered=destination is not None)
    if accelerator.is_main_process and not record.read(path):  # it was saved in place
        record.write(path, accelerator)
    call.result = path if isinstance(call.result, Path) else call.result
    return None


def _save_numbered(call: Call) -> None:
    """With automatic naming upstream deletes first. Here that hits placeholders, and the real ones go at the end."""
    accelerator = call.args[0]
    config, folder = accelerator.project_configuration, Path(accelerator.project_dir, "checkpoints")
    path, limit = folder / f"checkpoint_{accelerator.save_iteration}", config.total_limit
    names = os.listdir(folder) if folder.is_dir() else []
    oldest_first = sorted(names, key=lambda name: checkpoint_files.number_in(name) or 0)
    to_delete = [] if limit is None else oldest_first[: max(len(names) + 1 - limit, 0)]
    if path.name in names and path.name not in to_delete:
        config.total_limit = None  # upstream is about to raise, and would delete before it does
        try:
            return saving.in_place(call, path)
        finally:
            config.total_limit = limit

    @contextlib.contextmanager
    def redirect(staging: Staging) -> Iterator[None]:
        project_dir = config.project_dir

        def before_writing(barrier: Callable[[], None]) -> None:
            config.project_dir = project_dir
            undo()
            if not staging.has_room and accelerator.is_main_process:
                saving.say_once(f"{folder} has no room for one more checkpoint, so the oldest is deleted first")
                staging.delete(finite.may_be_deleted(staging.deleted()))
            barrier()

        try:
            config.project_dir = str(staging.project)
            with replaced_here(accelerator, "wait_for_everyone", before_writing) as undo:
                yield
        finally:
            config.project_dir = project_dir

    older = [name for name in names if name != path.name] if to_delete else []
    return _save_state(call, path, redirect, Destination(path, older, is_parent_listed=True, is_replaced=True))


def _save_trainer(call: Call) -> None:
    trainer, pushes = call.args[0], list[Callable[[], object]]()
    run_dir = getattr(trainer, patch_targets.TRAINER_RUN_DIR)(trial=call.argument("trial"))
    path = Path(run_dir, f"checkpoint-{trainer.state.global_step}")
    if not huggingface.saves_before_returning(trainer.accelerator):
        return saving.in_place(call, path)

    @contextlib.contextmanager
    def redirect(staging: Staging) -> Iterator[None]:
        def staged_run_dir(*_: Any, **__: Any) -> str:
            undo()  # a subclass that asks later gets the real one
            return str(staging.parent)

        def move_best(source: Any, target: Any) -> None:
            best = trainer.state.best_model_checkpoint
            if best and Path(best).parent in (Path(source), *saving.staged_parents()):
                trainer.state.best_model_checkpoint = os.path.join(target, Path(best).name)

        def save_to_json(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            move_best(staging.parent, run_dir)
            original(*args, **kwargs)
            move_best(run_dir, staging.parent)

        def push_later(original: Callable[[str], None], *_: Any, **__: Any) -> None:
            pushes.append(partial(original, os.path.join(run_dir, path.name)))

        try:
            move_best(run_dir, staging.parent)  # so that rotation spares its placeholder
            with (
                replaced_here(trainer, patch_targets.TRAINER_RUN_DIR, staged_run_dir) as undo,
                replaced_here(trainer, patch_targets.TRAINER_PUSH, push_later),
                replaced_here(type(trainer.state), "save_to_json", save_to_json),
            ):
                yield
        finally:
            move_best(staging.parent, run_dir)

    best = f"checkpoint-{getattr(trainer.state, 'best_global_step', None)}"
    older = [each.name for each in Path(run_dir).glob("checkpoint-*" if trainer.args.save_total_limit else best)]
    # Trainer uploads its folder in the background, less the names that begin with an underscore.
    destination = Destination(path, sorted(set(older) - {path.name}), prefix="_" if trainer.args.push_to_hub else ".")
    if saving.save(call, destination, redirect, trainer.accelerator.num_processes, all_call=True):
        finite.note_save(path, is_numbered=True)
        try:
            for push in pushes:
                push()
        except Exception as error:
            call.error = error  # it is upstream's
            raise
    return None
