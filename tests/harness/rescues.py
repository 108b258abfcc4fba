"""Runs rescue_job.py through a fault and a restart. The CPU tests, the GPU tests and the sweep share it."""

import json
import re
import shutil
import tempfile
from pathlib import Path

JOB = Path(__file__).with_name("rescue_job.py")
KILL, CRASH, HANG = "os.kill(os.getpid(), 9)", "raise OSError('bad sample')", "time.sleep(600)"
LONE_GATHER = "a.gather(torch.ones(3, device=a.device))"


def checksums(outcome):
    return sorted(re.findall(r"checksum \d \w+", outcome.output))


class Rescued:
    """One job's folder, through its attempts."""

    _uninterrupted = {}  # noqa: RUF012

    def __init__(self, forker, folder, ranks=2, env=None, store="torchrun", **given):
        self.forker, self.ranks, self.store, self.given = forker, ranks, store, given
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.env = ({"SAFE_ACCELERATE_RESCUE": "1"} if given.get("trainer") else {}) | (env or {})

    def start(self, upstream=False, **more):
        args = [json.dumps(self.given | more)]
        return self.forker.start(JOB, self.folder, self.ranks, self.env, args, upstream, self.store)

    def fail(self, *fault, **more):
        return self.start(fault=fault, **more).finish()

    @property
    def checkpoints(self):
        return sorted(int(each.name.split("-")[1]) for each in self.folder.glob("out/checkpoint-*"))

    def resume(self):
        shutil.rmtree(self.folder / "safe_accelerate_reports", ignore_errors=True)
        (outcome := self.start(pause=0).finish()).assert_finished()
        return outcome

    def uninterrupted(self):
        """The checksums of upstream alone."""
        given = self.given | {"pause": 0, "first": ""}
        if (key := json.dumps([self.ranks, given], sort_keys=True)) not in self._uninterrupted:
            control = Rescued(self.forker, self.folder.parent, self.ranks, self.env, **given)
            (outcome := control.start(upstream=True).finish()).assert_finished()
            self._uninterrupted[key] = checksums(outcome)
        return self._uninterrupted[key]

    def assert_resumes_exactly(self):
        outcome = self.resume()
        assert not outcome.reports, outcome.output
        assert checksums(outcome) == self.uninterrupted() and len(checksums(outcome)) == self.ranks

    def assert_saved(self, outcome, kind, steps, has_caveats=False):
        """The report and the disk agree on a step among these."""
        outcome.assert_stopped(kind)
        rescue = outcome.report["rescue"]
        assert rescue["saved"] and rescue["step"] in steps and rescue["step"] == self.checkpoints[-1], outcome.output
        assert rescue["paths"] == [str(self.folder / "out" / f"checkpoint-{rescue['step']}")], outcome.output
        assert has_caveats is None or bool(rescue["caveats"]) == has_caveats, outcome.output
        assert not (rescue["exact"] and rescue["caveats"]), outcome.output
        assert outcome.output.count("Rescued:") == 1 and "checksum" not in outcome.output, outcome.output
        return rescue

    def assert_preempted(self, outcome, steps, has_caveats=False):
        rescue = self.assert_saved(outcome, "preempted", steps, has_caveats)
        assert outcome.codes == [75] * self.ranks and outcome.report["retryable"], outcome.output
        assert "Traceback" not in outcome.output and "saw an error" not in outcome.output, outcome.output
        return rescue

    def assert_nothing_saved(self, outcome, words):
        rescue = outcome.report["rescue"]
        assert not outcome.hung and not rescue["saved"] and words in rescue["summary"], outcome.output
        assert self.checkpoints == [10], outcome.output


# A loop that saves to one folder after step 4. `fault` runs before step 7's forward pass, or where `at` is called.
LATEST = """
import copy, functools, json, shutil
given = dict(first="", each="", before="", fault="", who=0, every=4, evaluate="")
given |= {given}
a = Accelerator(cpu="ON_GPU" not in os.environ)
set_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
done, extra = 0, lambda output: output
def save():
    a.save_state("out/latest")
exec(given["first"])
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(400, 4), batch_size=2)
wrapped, optimizer, loader = a.prepare(model, optimizer, loader)
safe_accelerate.on_rescue(save)
for batch in loader:
    exec(given["before"])
    if done == 6 and given["who"] in (rank, "all"):
        print("FAULT NOW")
        exec(given["fault"])
    a.backward(loss := wrapped(batch).square().mean())
    loss.item()
    optimizer.step()
    optimizer.zero_grad()
    done += 1
    exec(given["each"])
    if done == 4:
        save()
        a.wait_for_everyone()
    time.sleep(0.3 * (done > 6))
"""
PREEMPT = "os.killpg(0, 15)"
MAIN_IS_LATE = """
def save():
    time.sleep(done > 4 and rank == 0)
    a.save_state("out/latest")
"""
KILL_SOON = f"time.sleep(0.6), {KILL}"
EMA = "ema = torch.optim.swa_utils.AveragedModel(model).to(a.device); a.register_for_checkpointing(ema)"
# PEFT merges an adapter through `.data` too, so no version counter shows it.
FROZEN = {"first": "model[0].requires_grad_(False)", "fault": f"model[0].weight.data += 0.01; {CRASH}"}


def latest(**given):
    return LATEST.format(given=repr(given))


def step_in(checkpoint):
    import torch

    return int(torch.load(Path(checkpoint, "optimizer.bin"), map_location="cpu")["state"][0]["step"])
