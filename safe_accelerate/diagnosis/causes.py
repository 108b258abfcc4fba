"""What leads a script into a collective, in its author's terms."""

from typing import NamedTuple


class Cause(NamedTuple):
    name: str
    functions: tuple[str, ...]  # on the stack, in torch, accelerate or transformers
    label: str
    advice: str = ""  # for when only some ranks do it


# The first match wins, so an outer cause stands above those that it calls.
CAUSES = (
    Cause(
        "save",
        (
            "save_state",
            "save_model",
            "load_state",
            "get_state_dict",
            "save_pretrained",
            "state_dict",
            "_save_checkpoint",
        ),
        "a collective inside a save or load",
        "{ranks} saved or loaded state alone, and that gathers or waits on every rank.\n"
        "Make the call on all ranks, outside `if accelerator.is_main_process`; it writes from one rank by itself.",
    ),
    Cause(
        "loader",
        ("synchronize_rng_state", "synchronize_rng_states"),
        "broadcast of the loader's RNG state",
        "{ranks} started a prepared, shuffled DataLoader alone, and starting one needs every rank.\n"
        "Iterate it on all ranks, or leave this loader out of prepare().",
    ),
    Cause(
        "dispatch",
        ("_fetch_batches",),
        "broadcast of a loader's batch",
        "{ranks} read from a prepared DataLoader alone, and this one broadcasts each batch to every rank.\n"
        "Iterate it on all ranks, or leave this loader out of prepare().",
    ),
    Cause(
        "prepare",
        ("_verify_param_shape_across_processes", "_sync_module_states", "prepare_model"),
        "prepare (DDP's start-up)",
        "{ranks} prepared a model alone, and wrapping one in DDP needs every rank.\n"
        "Prepare it on all ranks, or pass evaluation_mode=True to prepare_model() if it is not trained.",
    ),
    Cause(
        "backward",
        ("_engine_run_backward", "backward"),
        "backward (gradient sync)",
        "{ranks} began a training step that the others did not, and its gradient sync needs every rank: the ranks have "
        "unequal batch counts, or one skipped a batch.\n"
        "Give every rank the same number of batches (prepare the loader, and agree on `break` or `continue` with "
        "accelerator.set_trigger()), or train inside accelerator.join_uneven_inputs().",
    ),
    Cause(
        "forward",
        ("_sync_buffers", "_pre_forward", "pre_forward"),
        "forward through the DDP or FSDP wrapper",
        "{ranks} ran a forward pass through the DDP or FSDP wrapper alone, and the wrapper syncs buffers or weights "
        "with every rank.\n"
        "Run it on all ranks. With DDP, one rank can validate on accelerator.unwrap_model(model) instead.",
    ),
    Cause(
        "gather",
        ("gather_for_metrics", "pad_across_processes", "gather_object", "gather"),
        "gather",
        "{ranks} called gather alone, and it needs every rank.\n"
        "Gather on all ranks, then use the result under `if accelerator.is_main_process`.",
    ),
    Cause(
        "barrier",
        ("wait_for_everyone",),
        "wait_for_everyone",
        "{ranks} reached a barrier that the others did not, so it stands on one branch only.\n"
        "Move it out of the `if`, so that every rank calls it equally often.",
    ),
)
BY_NAME = {cause.name: cause for cause in CAUSES}


def cause_among(functions: set[str]) -> str:
    return next((cause.name for cause in CAUSES if not functions.isdisjoint(cause.functions)), "")


def label(cause: str, op: str) -> str:
    return BY_NAME[cause].label if cause in BY_NAME else op
