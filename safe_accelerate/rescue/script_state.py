"""Finds the state that the script keeps beside its trained weights and its optimizers."""

import inspect
from itertools import islice
from types import FunctionType, MethodType
from typing import Any
from weakref import ref

from ..compat import huggingface
from ..runtime import state
from .reachable import Reachable, is_frameworks, own_methods

_MOST_MODULES = 4096


class Training:
    """The Trainer whose `train` runs, or has raised."""

    reference: "ref[Any] | None" = None
    global_step = 0  # as the latest optimizer step began
    unsaved_at_start: dict[str, object] | None = None  # what `outside_the_checkpoint` found before the first batch

    @property
    def trainer(self) -> Any:
        return self.reference and self.reference()


def _saved_by_upstream(accelerator: Any) -> list[object]:
    """The models and schedulers, with and without their wrappers."""
    found = [each for kind in ("models", "schedulers") for each in huggingface.prepared(accelerator, kind)]
    return [inner for each in found for inner in huggingface.unwrapped(each)]


def read_by_the_save(accelerator: Any) -> Reachable:
    """The registered objects, and what the script's save functions, save hooks and `on_save` callbacks can read."""
    functions: dict[str, Any] = {f"save function {at}": it for at, it in enumerate(state.current.savers.values())}
    objects: dict[str, Any] = {}
    if accelerator:
        functions |= {f"save hook {at}": each for at, each in enumerate(huggingface.save_hooks(accelerator))}
        for number, each in enumerate(huggingface.custom_objects(accelerator)):
            objects[f"{type(each).__name__}{number or ''}"] = each
    if trainer := state.current[Training].trainer:
        for each in (trainer, *trainer.callback_handler.callbacks):
            functions |= own_methods(each, huggingface.TRAINER_SAVE_METHODS)
    return Reachable(functions, objects, _saved_by_upstream(accelerator) if accelerator else ())


def outside_the_checkpoint(trainer: Any) -> dict[str, object] | None:
    """Returns the values that a Trainer's subclass, callbacks, model and data can read, and its checkpoint lacks.

    It returns None if equal values would prove nothing. A tensor, such as a teacher's, can change through `.data`.
    """
    modules, dataset = list(islice(trainer.model.modules(), _MOST_MODULES)), trainer.train_dataset
    saved = [trainer.state, trainer.control, trainer.args, trainer.lr_scheduler, *modules]
    saved += _saved_by_upstream(trainer.accelerator)
    functions: dict[str, Any] = {"compute_loss_func": getattr(trainer, "compute_loss_func", None)}
    for number, each in enumerate((trainer, *trainer.callback_handler.callbacks)):
        functions |= {f"{name} {number}": method for name, method in own_methods(each).items()}
    for number, each in enumerate(modules):
        if type(forward := type(each).forward) is FunctionType and not is_frameworks(inspect.unwrap(forward)):
            functions[f"forward {number}"] = MethodType(forward, each)
    code = Reachable(functions, {}, [*saved, dataset])
    data = Reachable(own_methods(dataset), {"data_collator": trainer.data_collator, "train_dataset": dataset}, saved)
    is_all_read = code.is_complete and data.is_complete and not code.is_truncated and len(modules) < _MOST_MODULES
    return code.values | data.values if is_all_read and not code.tensors else None


def has_registered_state(accelerator: Any) -> bool:
    return bool(huggingface.custom_objects(accelerator) or huggingface.save_hooks(accelerator))
