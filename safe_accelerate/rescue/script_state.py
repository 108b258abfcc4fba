"""Finds the state that the script keeps beside its trained weights and its optimizers."""

from itertools import islice
from typing import Any
from weakref import ref

from ..compat import huggingface
from ..runtime import state
from .reachable import Reachable, own_methods

_MOST_MODULES = 256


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


def outside_the_checkpoint(trainer: Any) -> Reachable:
    """What a Trainer's subclass, callbacks, model and data can read, and its checkpoint does not hold."""
    functions: dict[str, Any] = {"compute_loss_func": getattr(trainer, "compute_loss_func", None)}
    for number, each in enumerate((trainer, *trainer.callback_handler.callbacks, trainer.train_dataset)):
        functions |= {f"{name} {number}": method for name, method in own_methods(each).items()}
    for name, module in islice(trainer.model.named_modules(), _MOST_MODULES):
        functions |= {f"{name} {it}": method for it, method in own_methods(module, ["forward"]).items()}
    objects = {"data_collator": trainer.data_collator, "train_dataset": trainer.train_dataset}
    saved = [trainer.state, trainer.control, trainer.args, trainer.lr_scheduler, *islice(trainer.model.modules(), 4096)]
    return Reachable(functions, objects, [*saved, *_saved_by_upstream(trainer.accelerator)])


def has_registered_state(accelerator: Any) -> bool:
    return bool(huggingface.custom_objects(accelerator) or huggingface.save_hooks(accelerator))
