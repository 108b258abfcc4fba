import os
from pathlib import Path

import pytest
from harness import Forker

STANDINS = Path(__file__).parents[1] / "standins"
FAKE_NVML = Path(__file__).with_name("nvml")


def with_standins(*more):
    folders = [*more, STANDINS / "nccl_site", STANDINS, os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))), "FAKE_FAULT": "none"}


@pytest.fixture(scope="session")
def forker():
    """Jobs in this folder run on the stand-in for NCCL."""
    forker = Forker(env=with_standins() | {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": ""})
    yield forker
    forker.close()


class ProbeLog:
    def __init__(self, path):
        self.path = path
        self.env = {"FAKE_PROBE_LOG": path}
        path.touch()

    @property
    def pids(self):
        return [int(pid) for pid in self.path.read_text().split()]


@pytest.fixture
def probes(tmp_path):
    return ProbeLog(tmp_path / "probes")
