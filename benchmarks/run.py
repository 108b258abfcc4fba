"""Runs upstream, upstream with its debug switches, and safe_accelerate side by side. Use an idle machine."""

import argparse
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import nccl
import overhead
from common import HERE, Forker, progress
from detection import detection
from goodput import goodput, healthy_step
from growth import growth
from resuming import resuming
from saving import saving
from scale import scale


def script(name):
    progress(name)
    done = subprocess.run([sys.executable, HERE / name], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


PARTS = {
    "speed": lambda forker: overhead.side_by_side(forker, generations=8, rounds=10),
    "paired": overhead.paired_steps,
    "import": lambda _: overhead.import_time(repeats=5),
    "memory": overhead.memory,
    "growth": growth,
    "detection": lambda forker: detection(forker, repeats=2),
    "scale": lambda _: scale(),
    "saving": saving,
    "resuming": resuming,
    "goodput": lambda _: goodput(),
    "trainer_step": lambda _: healthy_step(rounds=5, steps=300),
    "transport": lambda _: script("transport.py"),
    "device_map": lambda _: script("device_map.py"),
    "nccl": lambda _: nccl.measure(repeats=3),  # needs GPUs, so it runs only when named
}


def spell(result):
    if not isinstance(result, dict):
        return f"{result:.3f}"
    interval = f" ({result['low']:.3f} to {result['high']:.3f})" if "low" in result else ""
    return f"{result['value']:.3f}{interval}"


def draw_chart(results, path):
    from matplotlib import pyplot

    ranked = sorted(results.items(), key=lambda each: each[1]["value"])
    shares, low, high = ([100 * result[key] for _, result in ranked] for key in ("value", "low", "high"))
    errors = [[a - b for a, b in zip(*pair, strict=True)] for pair in ((shares, low), (high, shares))]
    colours = ["#0072b2" if name.startswith("safe-") else "#b0b0b0" for name, _ in ranked]
    names = [name for name, _ in ranked]
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 2.8), sharey=True, layout="constrained")
    left.bar_label(left.barh(names, shares, xerr=errors, color=colours), fmt="%.0f%%", padding=3, fontsize=9)
    left.set(xlabel="goodput, in % of an uninterrupted run")
    twice = [result["steps_taken_twice"] for _, result in ranked]
    right.bar_label(right.barh(names, twice, color=colours), padding=3, fontsize=9)
    right.set(xlabel="steps that were lost and taken again")
    figure.suptitle("120 steps of Trainer on two CPU ranks, through a kill, a hang and a preemption", fontsize=10)
    for axes in (left, right):
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=list(PARTS)[:-1], help="the rest keep their last results"
    )
    parser.add_argument("--out", type=Path, default=HERE / "results", help="folder for results.json and chart.png")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    machine = {"cores": os.cpu_count(), "system": platform.system(), "python": platform.python_version()}
    versions = {name: version(name) for name in ("torch", "accelerate")}
    results["machine for nccl" if options.only == ["nccl"] else "machine"] = machine | versions
    forker = Forker(["diffusers.models.unets.unet_2d"])
    for part in options.only:
        results[part] = PARTS[part](forker)
        for name, result in results[part].items():
            others = "".join(f"; {arm} {spell(result[arm])}" for arm in ("control", "debug") if arm in result)
            print(
                f"{name}: {spell(result)} {result.get('unit', 'x')}; target {result.get('target')}{others}", flush=True
            )
        path.write_text(
            json.dumps(json.loads(json.dumps(results), parse_float=lambda s: float(f"{float(s):.4g}")), indent=1) + "\n"
        )
    if "goodput" in options.only:
        draw_chart(results["goodput"], options.out / "chart.png")


if __name__ == "__main__":
    main()
