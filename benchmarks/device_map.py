"""The time of a forward pass that upstream already handles, as a ratio to upstream's.

python benchmarks/device_map.py [processes]

The models are split over cuda:0 and the CPU where there is a GPU, and over virtual devices otherwise. They are tiny, so
hooks weigh more than they would in use. Virtual devices run each kernel through Python, which flatters the ratio; the
measures on the CPU have no such padding. A ratio moves by about 0.02 with a process's memory layout, so each row is
measured in several processes, one after the other.
"""

import copy
import json
import logging
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

os.environ.update(USE_HUB_KERNELS="NO")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from standins import virtual_devices

CUDA = torch.cuda.is_available()
ACCELERATOR = torch.device("cuda", 0) if CUDA else virtual_devices.install()[0]

from accelerate import dispatch_model  # noqa: E402
from accelerate.utils import send_to_device  # noqa: E402
from common import with_interval  # noqa: E402
from device_map import models  # noqa: E402

import safe_accelerate  # noqa: E402

TARGET = 1.03
WARM_UP = 5
SECONDS_A_ROW = 1 if CUDA else 2  # in each process
GENERATING = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}


def workloads():
    """Each with its name, model, inputs, device_map and main device. With "cpu" as that, nothing is offloaded to it."""
    llama, tokens = models.llama(tied=False)
    wide, _ = models.llama(tied=False, width=768)
    unet, image = models.unet()
    layers, rows = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))), {"input": torch.ones(8, 64)}
    front = ("model.embed_tokens", "model.rotary_emb", "model.layers.0")
    back = ("model.layers.1", "model.norm", "lm_head")
    up = ("mid", "up", "conv_norm", "conv_out")

    first, second, pair = ("cpu", 0, "the CPU and cuda:0") if CUDA else (0, 1, "two virtual devices")
    yield f"llama on {pair}", llama, tokens, dict.fromkeys(front, first) | dict.fromkeys(back, second), first
    halves = {name: second if name.startswith(up) else first for name, _ in unet.named_children()}
    yield f"unet on {pair}", unet, image, halves, first
    yield f"linear layers on {pair}", layers, rows, {str(i): first if i < 4 else second for i in range(8)}, first

    one, offloaded = "cuda:0" if CUDA else "a virtual device", dict.fromkeys(front + back, 0) | {back[0]: "cpu"}
    yield f"llama on {one} with a layer offloaded to the CPU", llama, tokens, offloaded, 0
    yield f"768-wide llama on {one} with a layer offloaded to the CPU", wide, tokens, offloaded, 0
    if CUDA:
        yield "llama hooked on cuda:0", llama, tokens, dict.fromkeys(front + back, 0), 0
        yield "llama on cuda:0 with a layer on disk", llama, tokens, offloaded | {back[0]: "disk"}, 0
        return

    on_cpu = dict.fromkeys(front + back, "cpu")
    yield "llama hooked on the CPU", llama, tokens, on_cpu, "cpu"
    yield "llama hooked on the CPU, generating", llama, tokens | GENERATING, on_cpu, "cpu"
    yield "linear layers hooked on the CPU", layers, rows, {str(index): "cpu" for index in range(8)}, "cpu"
    yield "llama with a layer on disk", llama, tokens, on_cpu | {back[0]: "disk"}, "cpu"
    yield "768-wide llama with a layer on disk", wide, tokens, on_cpu | {back[0]: "disk"}, "cpu"


def dispatched(model, device_map, main_device, folder):
    """A model dispatched while the package is uninstalled keeps upstream's hooks for good."""
    options = {"skip_keys": getattr(model, "_skip_keys_device_placement", None), "force_hooks": True}
    return dispatch_model(copy.deepcopy(model), device_map, main_device, offload_dir=folder, **options)


def seconds(model, inputs):
    start = time.perf_counter()
    model.generate(**inputs) if "max_new_tokens" in inputs else model(**inputs)
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def measure(arms, inputs, rng):
    """The medians of the paired ratios to upstream."""
    for model in [*arms.values()] * WARM_UP:
        seconds(model, inputs)
    times, deadline = [], time.monotonic() + SECONDS_A_ROW
    while time.monotonic() < deadline:
        times.append({name: seconds(arms[name], inputs) for name in rng.sample(list(arms), len(arms))})
    return {name: statistics.median(taken[name] / taken["upstream"] for taken in times) for name in ("ours", "control")}


def one_process(seed):
    torch.set_num_threads(1)
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    rng, ratios = random.Random(seed), {}
    for name, model, inputs, device_map, main_device in workloads():
        with tempfile.TemporaryDirectory() as folder:
            arms = {}
            for arm in rng.sample(["upstream", "control", "ours"], 3):
                safe_accelerate.install() if arm == "ours" else safe_accelerate.uninstall()
                arms[arm] = dispatched(model, device_map, main_device, folder)
            safe_accelerate.install()
            device = "cpu" if main_device == "cpu" else ACCELERATOR
            ratios[name] = measure(arms, send_to_device(inputs, device), rng)
    return ratios


def main(processes=9):
    runs, results = [], {}
    for seed in range(processes):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            runs.append(pool.submit(one_process, seed).result())
    for name in runs[0]:
        ours, control = ([run[name][arm] for run in runs] for arm in ("ours", "control"))
        result = with_interval(ours) | {"control": statistics.median(control), "target": TARGET, "processes": processes}
        results[f"device_map: {name}"] = {key: round(figure, 4) for key, figure in result.items()}
        print("{:72} {value:.3f} (95%: {low:.3f} to {high:.3f}), control {control:.3f}".format(name, **result))
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
