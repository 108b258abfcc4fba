"""What released versions have left on disk opens whole. The samples were written by those versions."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from safe_accelerate import Report
from safe_accelerate.report import files

STORED = Path(__file__).with_name("stored")
LOAD = """
    subprocess.run(["tar", "--xattrs", "-xzf", {archive!r}], check=True)
    a = start()
    model = torch.nn.Linear(1, 1, bias=False)
    model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.5))
    a.load_state({folder!r})
    print("loaded", model.weight.item(), optimizer.state[model.weight]["momentum_buffer"].item())
"""


def load(run, archive, folder):
    outcome = run(LOAD.format(archive=str(STORED / archive), folder=folder), ranks=1)
    outcome.assert_healthy()
    return outcome


def test_a_checkpoint(run):
    assert "loaded 1.0 -1.0" in load(run, "checkpoint-0.3.0.tar.gz", "checkpoint").output


def test_a_save_that_was_killed_as_it_moved_its_files_into_place(run, tmp_path):
    """The folder holds the second step's weights and the first step's optimizer."""
    subprocess.run(["tar", "-xzf", STORED / "killed-merge-0.3.0.tar.gz", "-C", tmp_path], check=True)
    assert torch.load(tmp_path / "merge/latest/optimizer.bin")["state"][0]["momentum_buffer"].item() == -1
    outcome = load(run, "killed-merge-0.3.0.tar.gz", "merge/latest")
    assert "loaded 2.5 -1.5" in outcome.output
    assert os.listdir(outcome.folder / "merge") == ["latest"]


def test_a_rescues_report():
    report = files.load(path := STORED / "rescue-report-0.3.0.json")
    assert report == json.loads(path.read_text())
    assert "Rescued: rank 0 saved step 2 to /data/run/out/checkpoint-2" in str(Report(report))


@pytest.mark.parametrize("version", ["0.1.2", "0.3.0"])
def test_a_split_model_that_was_pickled_whole(version):
    model = torch.load(STORED / f"split-model-{version}.pt", weights_only=False)
    assert model.cpu()(torch.ones(1)).item() == 10
