"""On two GPUs, simulated or real: from a planted hang to its report, and what the link probe adds to a start-up."""

import re
import statistics
import tempfile
import textwrap
from datetime import datetime
from pathlib import Path

from common import HERE, progress
from harness import programs
from harness.gpus import IS_SIMULATED, GpuForker, nccl_backends, selecting

# Each rank says when it comes to the line at which the ranks part.
ARRIVAL = 'print("FAULT NOW", __import__("time").time(), flush=True)'
START_UP = """
began = time.perf_counter()
dist.init_process_group("nccl")
dist.barrier()
print(f"took {time.perf_counter() - began}")
dist.destroy_process_group()
"""


def planted_hangs():
    demo = (HERE.parent / "examples" / "train_unet.py").read_text()
    parting = "    if accelerator.is_main_process or not options.bug:"
    yield "the demo", demo.replace(parting, f"    {ARRIVAL}\n{parting}")
    for name in ("Trainer", "FSDP2", "FSDP2 plugin"):
        source = textwrap.dedent(programs.source_of(name))
        yield name, programs.PRELUDE + source.replace("def bug(step):", f"def bug(step):\n    step == 3 and {ARRIVAL}")


def run(forker, source, env, arguments=(), upstream=False):
    with tempfile.TemporaryDirectory() as scratch:
        (script := Path(scratch, "job", "train.py")).parent.mkdir()
        script.write_text(source)
        return forker.start(script, script.parent, 2, env, arguments, upstream).finish()


def seconds_to_report(forker, source, backend):
    env = selecting(backend) | {"BUG": 1, "ON_GPU": 1, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    outcome = run(forker, source, env | {"SAFE_ACCELERATE_TRANSPORT": "native"}, ["--bug", "--images=512"])
    outcome.assert_stopped("collective_mismatch")
    last_arrival = max(map(float, re.findall(r"FAULT NOW ([\d.]+)", outcome.output)))
    return datetime.fromisoformat(outcome.report["time"]).timestamp() - last_arrival


def added_to_start_up(forker):
    """By the first probe, and by a cached verdict."""
    with tempfile.TemporaryDirectory() as cache:
        arms = (run(forker, programs.PRELUDE + START_UP, {"XDG_CACHE_HOME": cache}, (), arm) for arm in (1, 0, 0))
        upstream, first, cached = (max(map(float, re.findall(r"took (\S+)", each.output))) for each in arms)
        assert list(Path(cache).glob("*/*.json")), "the probe did not finish"
    return first - upstream, cached - upstream


def measure(repeats):
    forker, results = GpuForker([*programs.MODULES, "diffusers.models.unets.unet_2d"]), {}
    where = "simulated GPUs" if IS_SIMULATED else "real GPUs"
    for backend in nccl_backends():
        for name, source in planted_hangs():
            progress(f"nccl: {name} on {backend}")
            seconds = [seconds_to_report(forker, source, backend) for _ in range(repeats)]
            spread = {"value": max(seconds), "low": min(seconds), "high": max(seconds)}
            results[f"report: {name}, {backend}, {where}"] = spread | {"target": 3, "unit": "s"}
    first, cached = map(statistics.median, zip(*(added_to_start_up(forker) for _ in range(repeats)), strict=True))
    return results | {
        f"first probe, {where}": {"value": first, "unit": "s"},
        f"cached verdict, {where}": {"value": 1000 * cached, "unit": "ms", "target": 100},
    }
