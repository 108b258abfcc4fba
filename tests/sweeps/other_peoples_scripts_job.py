"""Does what `python -m safe_accelerate.run script args` does, and logs each step that an optimizer of rank 0 takes."""

import os
import runpy
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS = os.path.abspath("steps")


def log_step(optimizer, _args, _kwargs):
    with open(STEPS, "a") as log:
        print(type(optimizer).__name__, id(optimizer), file=log)


if __name__ == "__main__":
    if os.environ["RANK"] == "0":
        register_optimizer_step_post_hook(log_step)
    # A forked rank has read PYTHONPATH long ago.
    sys.path[1:1] = filter(None, [os.environ["SWEEP_LIBRARY"]])
    if os.environ["SWEEP_UPSTREAM"]:
        del sys.argv[0]
        sys.path[0] = os.path.dirname(sys.argv[0])
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module("safe_accelerate.run", run_name="__main__", alter_sys=True)
