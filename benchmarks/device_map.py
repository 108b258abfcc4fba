"""The time of a forward pass that upstream already handles, as a ratio to upstream's.

python benchmarks/device_map.py [rounds]

The models are tiny, so hooks weigh more than they would in use. Virtual devices run each kernel through Python, which
flatters the ratio; the measures on the CPU have no such padding.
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
from pathlib import Path

os.environ.update(USE_HUB_KERNELS="NO", CUDA_VISIBLE_DEVICES="")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from standins import virtual_devices

FIRST, _ = virtual_devices.install()

from accelerate import dispatch_model  # noqa: E402
from placement import models  # noqa: E402

import safe_accelerate  # noqa: E402

TARGET = 1.03
WARM_UP = 5


def workloads():
    llama, tokens = models.llama(tied=False)
    unet, image = models.unet()
    front = ("model.embed_tokens", "model.rotary_emb", "model.layers.0")
    back = ("model.layers.1", "model.norm", "lm_head")
    on_cpu = dict.fromkeys(front + back, "cpu")
    halves = {name: int(name.startswith(("mid", "up", "conv_norm", "conv_out"))) for name, _ in unet.named_children()}
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
    rows = {"input": torch.ones(8, 64)}
    yield "llama on two virtual devices", llama, tokens, dict.fromkeys(front, 0) | dict.fromkeys(back, 1), FIRST
    yield "unet on two virtual devices", unet, image, halves, FIRST
    yield "linear layers on two virtual devices", layers, rows, {str(index): index // 4 for index in range(8)}, FIRST
    yield "llama hooked on the CPU", llama, tokens, on_cpu, "cpu"
    yield "linear layers hooked on the CPU", layers, rows, {str(index): "cpu" for index in range(8)}, "cpu"
    on_disk = on_cpu | {"model.layers.1": "disk"}
    yield "llama with a layer on disk", llama, tokens, on_disk, "cpu"
    yield "768-wide llama with a layer on disk", *models.llama(tied=False, width=768), on_disk, "cpu"


def dispatched(model, device_map, folder):
    """A model dispatched while the package is uninstalled keeps upstream's hooks for good."""
    skip_keys = getattr(model, "_skip_keys_device_placement", None)
    return dispatch_model(copy.deepcopy(model), device_map, offload_dir=folder, skip_keys=skip_keys, force_hooks=True)


@torch.no_grad()
def measure(arms, inputs, rounds, rng):
    times = {name: [] for name in arms}
    for _ in range(WARM_UP + rounds):
        for name in rng.sample(list(arms), len(arms)):
            start = time.perf_counter()
            arms[name](**inputs)
            times[name].append(time.perf_counter() - start)
    ours, control = (
        [mine / theirs for mine, theirs in zip(times[name], times["upstream"], strict=True)][WARM_UP:]
        for name in ("ours", "control")
    )
    medians = sorted(statistics.median(rng.choices(ours, k=rounds)) for _ in range(1000))
    figures = statistics.median(ours), medians[25], medians[974], statistics.median(control), TARGET
    return dict(zip(("value", "low", "high", "control", "target"), (round(x, 4) for x in figures), strict=True))


def main(rounds=300):
    torch.set_num_threads(1)
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    rng, results = random.Random(0), {}
    for name, model, inputs, device_map, device in workloads():
        with tempfile.TemporaryDirectory() as folder:
            safe_accelerate.uninstall()
            arms = {arm: dispatched(model, device_map, folder) for arm in ("upstream", "control")}
            safe_accelerate.install()
            arms["ours"] = dispatched(model, device_map, folder)
            result = measure(arms, {key: value.to(device) for key, value in inputs.items()}, rounds, rng)
        results[f"device_map: {name}"] = result
        print("{:40} {value:.3f} (95%: {low:.3f} to {high:.3f}), control {control:.3f}".format(name, **result))
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
