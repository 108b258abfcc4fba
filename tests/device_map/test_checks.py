"""Runs every function in `checks/` on two virtual devices, and as a GPU test on CUDA devices."""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import hooks
from harness import QUICK_IMPORTS

HERE = Path(__file__).parent
CHECKS = [
    f"{path.stem}.{name}"
    for path in sorted(HERE.glob("checks/*.py"))
    for name in re.findall(r"^def ((?:repairs|keeps|says)_\w+)", path.read_text(), re.MULTILINE)
]
A_BUG_IN_THE_CHECK = r"(NameError|UnboundLocalError|ImportError|ModuleNotFoundError|SyntaxError)\b"
GPUS_NEEDED = {"cuda+cpu": 1, "cuda": 2}


def applies(check, rig):
    if check.endswith("_on_virtual"):
        return rig == "virtual"
    if rig == "cuda+cpu" and torch.cuda.device_count() > 1 and "compil" in check:
        return False  # these are slow, and two GPUs show more
    return not (check.endswith("_on_two") and rig.endswith("+cpu"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workers = {}

    def start(rig):
        folder = tmp_path_factory.mktemp("placement")
        variables = {name: value for name, value in os.environ.items() if not name.startswith("SAFE_ACCELERATE")}
        variables |= {"PLACEMENT_RIG": rig, "USE_HUB_KERNELS": "NO", "OMP_NUM_THREADS": "1"}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [*HERE.parents[:2], QUICK_IMPORTS]))
        if rig == "virtual":
            variables["CUDA_VISIBLE_DEVICES"] = ""  # or accelerate would take device 0 for a real GPU
        command = [sys.executable, "-m", "device_map.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # Linux shares the cores out by session, and each rank of the other tests has its own.
        return subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, **pipes)

    def ask(rig, check, patched):
        # A worker that fails to answer is not put back, or its late reply would be taken for the next check's.
        worker = workers.pop(rig, None) or start(rig)
        try:
            print(json.dumps({"name": check, "patched": patched}), file=worker.stdin, flush=True)
            reply = json.loads(worker.stdout.readline())
        except BaseException:
            worker.kill()
            raise
        workers[rig] = worker
        return reply["error"], reply["said"]

    yield ask
    for worker in workers.values():
        worker.communicate()


@functools.cache
def why_no_pretrained_model():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        return f"distilgpt2 cannot be downloaded: {error}"
    return None


def skip_unless_possible(check, rig):
    if torch.cuda.device_count() < GPUS_NEEDED.get(rig, 0):
        pytest.skip(f"needs {GPUS_NEEDED[rig]} CUDA device(s)")
    if rig == "virtual" and not hasattr(torch._C, "_acc"):
        pytest.skip("this torch cannot define a device in Python")
    if check.startswith(("adapters.", "generation.", "libraries.")) or "model_outputs" in check:
        for library in ("diffusers", "transformers", "peft"):
            if not importlib.util.find_spec(library):
                pytest.skip(f"needs {library}")
    if "wherever_the_compiler" in check and not hasattr(hooks, "_compiler_disable"):
        pytest.skip("this accelerate cannot compile an offloaded model")
    if "distilgpt2" in check and why_no_pretrained_model():
        pytest.skip(why_no_pretrained_model())


def passes_with_us(run, rig, check):
    skip_unless_possible(check, rig)
    error, said = run(rig, check, patched=True)
    assert error is None, error
    assert not [message for message in said if "internal error" in message]
    if ".keeps_" in check:
        assert not said


def in_its_worker(check):
    """A worker takes long to import the compiler or a model library, so the checks that need the same share one."""
    module = check.partition(".")[0]
    name = (
        "libraries"
        if module in ("adapters", "generation", "libraries")
        else "compiling"
        if "compil" in check
        else "plain"
    )
    return pytest.param(check, marks=pytest.mark.xdist_group(name))


@pytest.mark.parametrize("check", list(map(in_its_worker, CHECKS)))
def test_on_virtual_devices(run, check):
    passes_with_us(run, "virtual", check)


@pytest.mark.parametrize("check", [check for check in CHECKS if ".says_" not in check])
@pytest.mark.upstream
def test_upstream_alone(run, check):
    skip_unless_possible(check, "virtual")
    error, _ = run("virtual", check, patched=False)
    if ".keeps_" in check:
        assert error is None, error
    else:
        assert error is not None, "upstream handles this: it is no repair"
        assert not re.match(A_BUG_IN_THE_CHECK, error.strip().rpartition("\n")[2]), error


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rig", "check"),
    [
        pytest.param(rig, check, marks=pytest.mark.xdist_group(rig))  # a worker takes long to start
        for rig in GPUS_NEEDED
        for check in CHECKS
        if applies(check, rig)
    ],
)
def test_on_gpus(run, rig, check):
    passes_with_us(run, rig, check)
