"""Runs checks on request. Virtual devices cannot be uninstalled, so they live here and not in pytest's process."""

import importlib
import json
import sys
import traceback

import torch

import safe_accelerate
from device_map import rig


def run(name, patched):
    module, _, function = name.partition(".")
    check = getattr(importlib.import_module(f"device_map.checks.{module}"), function)
    safe_accelerate.install() if patched else safe_accelerate.uninstall()
    rig.said.clear()
    torch.manual_seed(0)
    try:
        check()
        assert not torch.overrides.has_torch_function((torch.empty(0),)), "a torch function mode was left on"
    except BaseException:  # pytest's own failures are not Exceptions
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    for request in sys.stdin:
        error = run(**json.loads(request))
        print(json.dumps({"error": error, "said": rig.said}), file=replies, flush=True)
