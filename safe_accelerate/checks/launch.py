"""The launch check: processes that were launched together must not each train alone."""

import contextlib
import os
from typing import Any

import psutil
from torch.utils.data import get_worker_info

from ..report.schema import Report, Row
from ..runtime import policy, stacks
from ..runtime.job import Job
from ..system import processes

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def on_launch(partial_state: Any, job: Job | None) -> None:
    # A script that made its own process group may well be syncing its ranks itself.
    if getattr(partial_state, "num_processes", None) != 1 or (job and not job.made_by_accelerate):
        return
    names = next((pair for pair in _LAUNCHERS if all(os.environ.get(name, "").isdecimal() for name in pair)), None)
    if names is None or (size := int(os.environ[names[1]])) < 2 or not policy.claim_report("launch", None):
        return
    if _is_a_helper_of_a_rank(names[0]):
        return
    if names[0] == "RANK" and "LOCAL_RANK" in os.environ:
        advice = (
            "accelerate found no GPU, and without one it joins the ranks only when asked to.\n"
            "Make the GPUs visible (CUDA_VISIBLE_DEVICES, the driver, a CUDA build of torch), or pass cpu=True to "
            "Accelerator (`--cpu` to accelerate launch, use_cpu=True to Trainer)."
        )
    else:
        advice = (
            "accelerate joins the ranks only when RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are set.\n"
            "Start them with torchrun or accelerate launch, or export those variables for each task."
        )
    row = Row.of(int(os.environ[names[0]]), "num_processes is 1", stacks.about_this_rank(stacks.call_site(1)))
    summary = f"{size:,} processes were launched, but each runs alone on all of the data"
    policy.warn_or_raise_alone(Report.of("launch_mismatch", summary, advice, [row]))


def _is_a_helper_of_a_rank(rank_variable: str) -> bool:
    """Whether this is a rank's child, such as an evaluation script, which inherits its variables and is alone."""
    with contextlib.suppress(psutil.Error):  # an ancestor that cannot be read is no rank of ours
        for parent in psutil.Process().parents():
            if parent.environ().get(rank_variable) != os.environ[rank_variable]:
                break
            if parent.exe() == psutil.Process().exe() and not processes.is_launcher(parent):
                return True
    return get_worker_info() is not None
