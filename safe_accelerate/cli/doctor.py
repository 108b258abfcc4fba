"""`safe-accelerate doctor`: shows what is installed, which guards are on, and whether the links between GPUs work."""

import json
import os
import platform
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from .. import __version__, settings
from ..links import machine, messages, workarounds
from ..links.machine import Gpu
from ..links.workarounds import FAULTS
from ..report.text import columns, printable, shorten

SCHEMA = 1
_PACKAGES = ("torch", "accelerate", "transformers", "diffusers", "deepspeed", "torch-xla", "wrapt", "nvidia-ml-py")
_DRIVER_SECONDS, _IMPORT_SECONDS = 20.0, 120.0

# This runs in a process of its own, because on a faulty machine these imports may hang or crash.
_ASK_A_JOB = """\
import json, sys
sys.path[:] = sys.argv[1:]
import safe_accelerate, accelerate, torch
has_nccl = torch.version.cuda and torch.distributed.is_available() and torch.distributed.is_nccl_available()
nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None
print("\\nanswer", json.dumps({"guards": safe_accelerate.status(), "cuda": torch.version.cuda, "nccl": nccl}))
"""


def main(as_json: bool) -> int:
    """Prints the findings. Returns 0 on a healthy machine, with or without a GPU, and 1 if there is a problem."""
    found = examine()
    print(json.dumps(found, indent=1) if as_json else "\n".join(map(printable, _lines(found))))
    return 0 if found["ok"] else 1


def examine() -> dict[str, Any]:
    """Checks this machine, and returns the findings as `--json` prints them. A broken link can take minutes."""
    job, nvidia = _ask_a_job(), machine.read_driver(_DRIVER_SECONDS)
    gpus = nvidia.visible_gpus()
    versions = {"safe_accelerate": __version__, "python": platform.python_version(), "system": platform.platform()}
    versions |= _installed_versions()
    ours = {name: value for name, value in os.environ.items() if name.startswith(settings.PREFIX.rstrip("_"))}
    if command := settings.PREFIX + "ON_FAILURE" in ours and settings.current.in_words()["ON_FAILURE"]:
        ours[settings.PREFIX + "ON_FAILURE"] = command
    free = machine.free_shared_memory()
    found: dict[str, Any] = {
        "schema": SCHEMA,
        "versions": versions | {"cuda": job.get("cuda"), "nccl": job.get("nccl"), "driver": nvidia.version},
        "guards": job.get("guards", {}),
        "settings": {name: _without_home(value) for name, value in (machine.nccl_settings() | ours).items()},
        "in_force": {name: _without_home(value) for name, value in settings.current.in_words().items()},
        "devices": [{"index": g.number, "name": g.name, "memory_mib": g.memory_mib, "nvlink": g.nvlink} for g in gpus],
        "shared_memory_free_mib": None if free is None else free // 2**20,
        "pairs": [],
        "tried": [],
        "recommended": {},
        "problems": [job["error"]] if "error" in job else [],
        "notes": [] if gpus or nvidia.trouble else [f"No NVIDIA GPU is visible ({nvidia.error or 'none is listed'})."],
    }
    for cause in machine.known_faults(nvidia, job.get("cuda")):
        harmless = cause.name == machine.SHARED_MEMORY and len(gpus) < 2
        found["notes" if harmless else "problems"].append(cause.text)
    if len(gpus) > 1 and "error" not in job:
        try:
            _probe(gpus, found)
        except Exception as error:  # The other findings are still worth printing.
            found["notes"].append(f"The links were not tested: {_without_home(repr(error))}.")
    return found | {"ok": not found["problems"]}


def _installed_versions() -> dict[str, str]:
    first_found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in first_found.items() if package}


def _ask_a_job() -> dict[str, Any]:
    """Imports the libraries in a child process, and returns the guards' states and CUDA versions, or an "error"."""
    command = [sys.executable, "-c", _ASK_A_JOB, *sys.path]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"Importing torch and accelerate did not finish in {_IMPORT_SECONDS:g} s."}
    for line in done.stdout.splitlines():
        if line.startswith(b"answer {"):
            return dict(json.loads(line.removeprefix(b"answer ")))
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {done.returncode}"
    return {"error": f"Importing torch and accelerate failed: {_without_home(shorten(last_line, 300))}"}


def _probe(gpus: list[Gpu], found: dict[str, Any]) -> None:
    """Probes the links between the GPUs, and adds the results to `found`."""
    from ..links.gpu_pairs import probe_all

    if sys.stderr.isatty():
        print(f"Probing {len(gpus)} GPUs. A broken link can take minutes to work round.", file=sys.stderr)
    pairs, search = probe_all(gpus)
    found["tried"] = messages.tried(search)
    for (first, second), result in sorted(pairs.items()):
        detail = result.results[result.ranks_of_kind[0]].text
        found["pairs"].append({"gpus": [first.number, second.number], "result": result.kind, "detail": detail})
    if search.state == workarounds.REPAIRED:
        found["recommended"] = search.env
        advice = f"It works with {workarounds.format_env(search.env)}. The likely cost: {workarounds.cost(search.env)}."
    elif search.state == workarounds.BROKEN or any(result.kind in FAULTS for result in pairs.values()):
        advice = "No setting was found that helps."
    else:
        if search.state == workarounds.UNKNOWN:
            found["notes"].append(f"The links were not tested: {search.tried[-1][1]}.")
        return
    found["problems"].append(f"A link between the GPUs is broken. {advice} {messages.WHAT_TO_CHECK}")


def _without_home(text: str) -> str:
    """Hides the home folder, since the output is meant to be pasted in public."""
    home = os.path.expanduser("~").rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text


def _lines(found: dict[str, Any]) -> Iterator[str]:
    def paragraphs(texts: list[str]) -> list[str]:
        style: dict[str, Any] = {"initial_indent": "  - ", "subsequent_indent": "    ", "break_on_hyphens": False}
        return [line for text in texts for line in textwrap.wrap(text, 100, **style)]

    devices = [
        (f"GPU {gpu['index']}", gpu["name"], f"{gpu['memory_mib'] or '?'} MiB", "NVLink" if gpu["nvlink"] else "")
        for gpu in found["devices"]
    ]
    free = found["shared_memory_free_mib"]
    off = {name: state for name, state in found["guards"].items() if not state.startswith("on")}
    sections = {
        "Versions": columns((name, version or "none") for name, version in found["versions"].items()),
        "Guards": columns(off.items())
        + ([f"  {'the other' if off else 'all'} guards are on"] if found["guards"] else []),
        "Settings in force": columns(found["in_force"].items()),
        "Variables": columns(found["settings"].items()),
        "Devices": (columns(devices) or ["  no GPU"]) + ([] if free is None else [f"  /dev/shm has {free:,} MiB free"]),
        "Links": columns(("GPU {} <-> GPU {}".format(*pair["gpus"]), pair["detail"]) for pair in found["pairs"]),
        "Tried": columns((workarounds.format_env(each["settings"]), each["detail"]) for each in found["tried"]),
        "Notes": paragraphs(found["notes"]),
        "Problems": paragraphs(found["problems"]),
        "Recommended settings": [f"  {messages.export_line(found['recommended']) if found['recommended'] else 'none'}"],
    }
    for title, lines in sections.items():
        yield from [title, *lines, ""] if lines else []
    yield "No problem was found." if found["ok"] else "This machine has a problem: see above."
