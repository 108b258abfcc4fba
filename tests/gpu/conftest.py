import textwrap
import uuid
from pathlib import Path

import pytest
from harness.gpus import SLEEPING, GpuForker, selecting

START = """
a = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=TIMEOUT))])
assert type(dist.group.WORLD._get_backend(a.device)).__name__ == BACKEND
size, ones = a.num_processes, lambda *shape: torch.ones(shape, device=a.device)
SECOND = 10**9  # of torch.cuda._sleep's cycles, about
"""
TRAIN = """
set_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
loader = torch.utils.data.DataLoader(range(12), shuffle=True)
model, optimizer, loader = a.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
def step(through=model):
    a.backward(through(torch.randn(8, 64, device=a.device) + rank).sin().sum())
    optimizer.step()
    optimizer.zero_grad()
for _ in range(3):
    step()
a.wait_for_everyone()
print("FAULT NOW")
"""
END = """
a.wait_for_everyone()
torch.cuda.synchronize()
dist.destroy_process_group()
"""


@pytest.fixture(scope="session")
def forker():
    return GpuForker(["safe_accelerate"])


class Probes:
    def __init__(self, log):
        self.log = log
        log.touch()

    @property
    def pids(self):
        return [int(pid) for pid in self.log.read_text().split()]


@pytest.fixture
def probes(forker, tmp_path, monkeypatch):
    """Every job of the test has its link probes counted, and forked from a warm process."""
    site, name, probes = Path(__file__).with_name("probe_site"), uuid.uuid4().hex, Probes(tmp_path / "probes")
    (folder := tmp_path / "probe server").mkdir()
    (server := forker.start(site / "server.py", folder, ranks=1, args=[name])).wait_for("listening")
    monkeypatch.setattr(forker, "env", {"PROBE_SERVER": name, "PROBE_LOG": probes.log, "PYTHONPATH": site} | SLEEPING)
    yield probes
    server.kill()


@pytest.fixture
def job(run, backend):
    """Runs `source` between a few training steps and a last barrier, with no link probe.

    A host that waits for a simulated GPU sleeps, unless the test asks for it to spin as on a real one.
    """

    def job(source, ranks=3, timeout=60, first="", before=TRAIN, after=END, after_fault=45, spin=False, **options):
        head = f"TIMEOUT, BACKEND = {timeout}, {backend!r}\n{first}"
        whole = head + START + before + textwrap.dedent(source) + after
        env = selecting(backend) | ({} if spin else SLEEPING) | options.pop("env", {})
        return run(whole, after_fault, ranks=ranks, env=env, **{"TRANSPORT": "native"} | options)

    return job
