"""The known causes of a stuck start-up, and the doctor."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import run_doctor

from safe_accelerate.links import gpu_pairs, machine

FAKE_NVML = Path(__file__).with_name("nvml")


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.syspath_prepend(FAKE_NVML)
    monkeypatch.setitem(sys.modules, "pynvml", None)  # so that whatever was there is put back
    del sys.modules["pynvml"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**33, free=2**33))

    def read(script):
        monkeypatch.setenv("FAKE_NVML", script)
        return machine.read_driver(1 if script == "hang" else 30)

    return read


def causes(found, torch_cuda=None):
    return [cause.name for cause in machine.known_faults(found, torch_cuda)]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("2", []),
        ("error 12", []),
        ("error 9", []),
        ("error 18", ["driver_mismatch"]),
        ("error 15", ["driver_failing"]),
        ("hang", ["driver_silent"]),
    ],
)
def test_the_state_of_the_driver(nvml, script, expected):
    assert causes(nvml(script)) == expected


def test_a_driver_is_too_old_only_by_a_major_version(nvml):
    assert causes(nvml("1"), "99.8") == []
    assert causes(nvml("1"), "100.0") == ["driver_too_old"]


def test_too_little_shared_memory(nvml, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**26, free=2**26))
    assert causes(nvml("1")) == ["shared_memory"]


@pytest.mark.parametrize(
    ("env", "stray"), [({}, True), ({"USE_TORCH_XLA": "0"}, False), ({"PJRT_DEVICE": "TPU"}, False)]
)
def test_torch_xla_is_found_without_importing_it(nvml, monkeypatch, tmp_path, env, stray):
    (tmp_path / "torch_xla.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert causes(nvml("1")) == ["torch_xla"] * stray


@pytest.mark.parametrize(("listed", "numbers"), [("", []), ("2, 0", [2, 0]), ("GPU-1ab,0", [1, 0]), ("0,-1,1", [0])])
def test_visible_gpus(nvml, monkeypatch, listed, numbers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert [gpu.number for gpu in nvml("3").visible_gpus()] == numbers


def test_nccls_own_file_counts_as_set_by_the_user(monkeypatch, tmp_path):
    (tmp_path / "nccl.conf").write_text("# NCCL_SHM_DISABLE=1\nNCCL_P2P_DISABLE=0\nNCCL_ALGO=Tree\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    found = machine.nccl_settings()
    assert (found["NCCL_P2P_DISABLE"], found["NCCL_ALGO"]) == ("0", "Ring") and "NCCL_SHM_DISABLE" not in found


@pytest.mark.parametrize("count", range(2, 10))
def test_every_pair_is_probed_once_and_no_gpu_twice_at_a_time(count):
    batches = list(gpu_pairs._disjoint_pairs(range(count)))
    assert sorted(pair for batch in batches for pair in batch) == [
        (a, b) for a in range(count) for b in range(a + 1, count)
    ]
    assert all(len({gpu for pair in batch for gpu in pair}) == 2 * len(batch) for batch in batches)


MISMATCHED_DRIVER = f"""
sys.path.insert(0, {str(FAKE_NVML)!r})
sys.modules.pop("pynvml", None)
os.environ["FAKE_NVML"] = "error 18"
"""


def test_a_stuck_set_seed_names_the_cause(run):
    source = "torch.manual_seed = lambda seed: time.sleep(600)\nset_seed(0)  # culprit\n"
    outcome = run(MISMATCHED_DRIVER + source, ranks=1, TIMEOUT=3)
    outcome.assert_stopped("stuck_call")
    assert "driver_mismatch" in outcome.report["environment"] and "version mismatch" in outcome.report["advice"]


def test_a_stuck_start_up_names_the_cause_once(start):
    source = """
from safe_accelerate import settings
settings.NOTICE_AFTER = 0.1
dist.distributed_c10d._new_process_group_helper = lambda *args, **kwargs: time.sleep(600)
dist.init_process_group("gloo")
"""
    job = start(MISMATCHED_DRIVER + source)
    job.wait_for("version mismatch")
    outcome = job.finish(3)
    assert outcome.hung and outcome.output.count("version mismatch") == 1


def doctor(tmp_path, *arguments, **env):
    return run_doctor(tmp_path, *arguments, PYTHONPATH=f"{tmp_path}:{FAKE_NVML}", **env)


def test_the_doctor_passes_a_machine_with_no_gpu(tmp_path):
    code, text = doctor(tmp_path, FAKE_NVML="error 12", SAFE_ACCELERATE_DISABLE="drift")
    assert code == 0 and "no GPU" in text and "accelerate" in text and "left out by the DISABLE setting" in text
    assert not list(tmp_path.iterdir())


def test_the_doctor_survives_a_machine_on_which_nothing_imports(tmp_path):
    for name in ("torch", "torch_xla"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('undefined symbol')")
    code, text = doctor(tmp_path, "--json", FAKE_NVML="error 18")
    problems = " ".join(json.loads(text)["problems"])
    assert code == 1 and all(words in problems for words in ("undefined symbol", "version mismatch", "torch-xla"))
