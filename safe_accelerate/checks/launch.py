"""The launch check: processes that were launched together must not each train alone."""

import contextlib
import linecache
import os
import re
import sys
from typing import Any

import psutil
from torch.utils.data import get_worker_info

from ..report.schema import Report, Row
from ..runtime import stacks
from ..runtime.job import Job
from ..shutdown import policy
from ..store import once
from ..system import processes

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def on_launch(partial_state: Any, job: Job | None) -> None:
    """Handles LAUNCH by warning if several processes were launched but accelerate sees only one.

    It never waits for other ranks, and raises under STRICT.
    """
    # A script that made its own process group may well be syncing its ranks itself.
    if getattr(partial_state, "num_processes", None) != 1 or (job and not job.made_by_accelerate):
        return
    names = next((pair for pair in _LAUNCHERS if all(os.environ.get(name, "").isdecimal() for name in pair)), None)
    if names is None or (size := int(os.environ[names[1]])) < 2 or not once.claim("launch"):
        return
    if _is_a_helper_of_a_rank(names[0]) or _shares_the_work_itself(*names):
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
    summary = f"{size:,} processes were launched, but accelerate runs each as a whole job of its own"
    policy.warn_or_raise_alone(Report.of("launch_mismatch", summary, advice, [row]))


def _shares_the_work_itself(rank_variable: str, size_variable: str) -> bool:
    """Returns whether the script reads its own task number, as for a sweep or to pick its part of the inputs."""
    if "mpi4py.MPI" in sys.modules and rank_variable.startswith(("OMPI", "PMI")):
        return True
    files = {line.file for line in stacks.call_site(depth=8)}
    source = "".join(each.partition("#")[0] for file in files for each in linecache.getlines(file))

    def is_read(variable: str) -> bool:
        return bool(re.search(rf"""["']{variable}["'](?!\]\s*=[^=])""", source))

    if rank_variable == "RANK":  # Many scripts that mean to train together read RANK, to decide who logs.
        return is_read(rank_variable) and is_read(size_variable)
    return is_read(rank_variable)


def _is_a_helper_of_a_rank(rank_variable: str) -> bool:
    """Returns whether this process is a rank's child, such as an evaluation script, that inherited its variables."""
    with contextlib.suppress(psutil.Error):  # An ancestor that cannot be inspected is not one of our ranks.
        for parent in psutil.Process().parents():
            if parent.environ().get(rank_variable) != os.environ[rank_variable]:
                break
            if parent.exe() == psutil.Process().exe() and not processes.is_launcher(parent):
                return True
    return get_worker_info() is not None
