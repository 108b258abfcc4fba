"""accelerate has just decided how many processes there are."""

import contextlib
import logging
import os
import re
import socket
from typing import Any

import psutil
from torch.utils.data import get_worker_info

from .. import reports
from ..diagnosis.report import Report, Row
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.job import launch_from_environment
from . import comparing, transport

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LAUNCHER_COMMAND = re.compile(r"torchrun|torch\.distributed\.|accelerate(\.commands\.| )launch")
_reported: list[Report] = []


def set_device(call: Call) -> Any:
    """The last step of PartialState's first construction."""
    result, state = call(), call.args[0]
    transport.follow_backend(state)
    # Trainer passes its timeout here, where accelerate ignores it once a group exists.
    if (job := rank.current_job()) and (timeout := call.caller().f_locals.get("kwargs", {}).get("timeout")):
        job.groups.lengthen_timeout(timeout)
    # A script that made its own process group may well be syncing its ranks itself.
    if getattr(state, "num_processes", None) == 1 and (job is None or job.made_by_accelerate):
        _check_launch(str(state.device))
    return result


def _check_launch(device: str) -> None:
    names = next((pair for pair in _LAUNCHERS if all(os.environ.get(name, "").isdecimal() for name in pair)), None)
    if names is None or _reported or (size := int(os.environ[names[1]])) < 2 or _is_a_helper_of_a_rank(names[0]):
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
    row = Row(int(os.environ[names[0]]), "num_processes is 1", stacks.here(), socket.gethostname(), device)
    summary = f"{size:,} processes were launched, but each runs alone on all of the data"
    _reported.append(report := Report.of("launch_mismatch", summary, advice, [row]))
    strict = comparing.is_strict()
    reports.announce_unless_saved(
        report, f"alone {launch_from_environment()}", logging.ERROR if strict else logging.WARNING
    )
    if strict:
        rank.raise_on_all_ranks(report, 1)


def _is_a_helper_of_a_rank(rank_variable: str) -> bool:
    """A rank's own child, such as an evaluation script, inherits its variables and is rightly alone."""
    with contextlib.suppress(psutil.Error):  # an ancestor that cannot be read is no rank of ours
        for parent in psutil.Process().parents():
            if parent.environ().get(rank_variable) != os.environ[rank_variable]:
                break
            if parent.exe() == psutil.Process().exe() and not _LAUNCHER_COMMAND.search(" ".join(parent.cmdline()[:3])):
                return True
    return get_worker_info() is not None
