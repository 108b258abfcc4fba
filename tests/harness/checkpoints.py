"""What the tests of saving share: a small training script, and ways to look at what it has left."""

import os

from .programs import PRELUDE

TRAIN = PRELUDE + (
    """
import errno, json, resource, shutil
from pathlib import Path
from accelerate.utils import ProjectConfiguration
def begin(limit=None, timeout=None, **options):
    global a, model, optimizer
    a = start(timeout, project_config=ProjectConfiguration("out", automatic_checkpoint_naming=bool(limit),
                                                           total_limit=limit, **options))
    set_seed(0)
    model = torch.nn.Linear(64, 64)
    model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))
    step()
def step():
    a.backward(model(torch.ones(2, 64)).sum())
    optimizer.step()
def hook(function):
    a.register_save_state_pre_hook(lambda models, weights, folder: function(folder))
def kill(*_):
    print("FAULT NOW")
    os.kill(os.getpid(), signal.SIGKILL)
def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
def end():
    a.wait_for_everyone()
    a.end_training()
"""
)
STATE = ["model.safetensors", "optimizer.bin", "random_states_0.pkl", "random_states_1.pkl"]


def names(folder):
    return sorted(os.listdir(folder))


def tree(folder):
    """Less the RNG states' bytes, since pickle names their storages by address."""
    paths = [path for path in folder.rglob("*") if path.name != "train.py"]

    def describe(path):
        is_compared = path.is_file() and not path.name.startswith("random_states")
        if path.is_symlink():
            return os.readlink(path)
        about = path.stat()
        return about.st_mode, about.st_uid, about.st_gid, about.st_nlink, is_compared and path.read_bytes()

    return {str(path.relative_to(folder)): describe(path) for path in paths}


def set_aside(folder):
    """The folders that hold what has been moved out of the script's way."""
    return sorted(folder.rglob("safe_accelerate_set_aside/*"))
