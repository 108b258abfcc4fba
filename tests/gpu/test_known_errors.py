"""DDP's errors on NCCL, and a GPU whose memory torch's own allocator finds exhausted."""

import pytest
from failures import test_ddp_errors as ddp
from failures import test_out_of_memory as memory
from failures.test_out_of_memory import LOOP, assert_explained
from harness import needs
from harness.gpus import SLEEPING, selecting

pytestmark = pytest.mark.gpu
FULL = "ran out of GPU memory"


@pytest.fixture
def small(run):
    def small(source, ranks=1, taken=0):
        env = SLEEPING | {"SIMULATED_GPU_MEMORY": 200, "SIMULATED_GPU_MEMORY_TAKEN": taken, "SIMULATED_GPUS": ranks}
        return run(source, ranks=ranks, env=env, TRANSPORT="native")

    return small


def test_ddps_errors(run, backend):
    options = {"env": selecting(backend) | SLEEPING, "TRANSPORT": "native"}
    run(ddp.CASES, **options).assert_healthy()
    ddp.assert_each_rank_names_its_own(run(ddp.RANKS_DIFFER, **options))


@needs("peft")
def test_ddps_errors_under_trainer(run):
    run(ddp.TRAINER, env=SLEEPING, TRANSPORT="native").assert_finished()


@pytest.mark.simulated
@pytest.mark.parametrize("case", memory.CASES)
def test_a_full_gpu(small, case):
    source, says, never_says, _ = memory.CASES[case]
    outcome = small(LOOP + source, ranks=2 if case == "kept losses" else 1)
    assert_explained(outcome, FULL, [*says, "of 200 MiB were free", "reserved and unused"], [*never_says, "pid"])


@pytest.mark.simulated
def test_the_advice_works(small):
    small(memory.all_advice_followed()).assert_healthy()


@pytest.mark.simulated
def test_another_process_has_the_memory(small):
    source = LOOP + "step(rows(10_000))"
    assert_explained(small(source, taken=150), FULL, ["pid 1 has 150 MiB"], ["smaller batch"])
    small(source).assert_healthy()


LARGE_MODEL = """
from accelerate import FullyShardedDataParallelPlugin as Plugin
plugin = Plugin(fsdp_version=2, auto_wrap_policy="size_based_wrap", min_num_params=10**5) if {sharded} else None
a = Accelerator(fsdp_plugin=plugin)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range({layers})))
model, optimizer = a.prepare(model, torch.optim.Adam(model.parameters(), foreach=False))
try:
    a.backward(model(torch.ones(1, 1024, device=a.device)).sum())
    torch.cuda.synchronize()  # A collective pending at exit is the likely cause of a rare abort in torch's watchdog.
    optimizer.step()
finally:
    optimizer.zero_grad()
dist.destroy_process_group()
"""


@pytest.mark.simulated
def test_a_model_that_is_too_large_is_measured_before_its_gradients_are_cleared(small):
    says = ["weights 48.0 MiB, gradients 96.0 MiB, optimizer state", "with FSDP"]
    assert_explained(small(LARGE_MODEL.format(sharded=False, layers=12), ranks=2), FULL, says, ["smaller batch"])
    small(LARGE_MODEL.format(sharded=True, layers=12), ranks=2).assert_healthy()
    says = ["weights 56.0 MiB, gradients 56.0 MiB, optimizer state", "over more GPUs"]
    assert_explained(small(LARGE_MODEL.format(sharded=True, layers=28), ranks=2), FULL, says, ["smaller batch"])
    small(LARGE_MODEL.format(sharded=True, layers=28), ranks=4).assert_healthy()


@pytest.mark.simulated
def test_a_script_that_catches_the_error_sees_nothing_and_gets_its_memory_back(small):
    source = """
import gc
from accelerate import find_executable_batch_size
gc.disable()
before = torch.cuda.memory_allocated()
try:
    step(rows(40_000))
except torch.OutOfMemoryError:
    print("caught")
optimizer.zero_grad()
assert torch.cuda.memory_allocated() == before
find_executable_batch_size(lambda size: step(rows(size)), 30_000)()
"""
    (outcome := small(LOOP + source)).assert_healthy()
    assert "caught" in outcome.output
    source = "import accelerate\naccelerate.find_executable_batch_size(lambda size: rows(2**26), 2)()"
    assert_explained(small(LOOP + source), FULL, ["No executable batch size", "asked for 1.0 GiB"], ["smaller"])


PREDICTIONS = """
import gc, transformers
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (logits := super().forward(x)).mean(), "logits": logits}
def evaluate(shrink=None, **options):
    gc.collect()
    arguments = transformers.TrainingArguments("out", report_to=[], disable_tqdm=True, **options)
    metrics = {"compute_metrics": lambda _: {}, "preprocess_logits_for_metrics": shrink}
    trainer = transformers.Trainer(Net(1, 2**17), arguments, **metrics)
    trainer.evaluate([{"x": torch.ones(1), "labels": 0}] * 200)
evaluate(eval_accumulation_steps=1), evaluate(lambda logits, _: logits.argmax(-1)), print("advice works")
evaluate()
"""


@needs("transformers")
@pytest.mark.simulated
def test_trainer_keeps_its_predictions(small):
    assert_explained(outcome := small(PREDICTIONS), FULL, ["MiB a batch", "eval_accumulation_steps"], ["detach"])
    assert "advice works" in outcome.output


LONG_SAMPLE = """
import transformers
class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=4, num_train_epochs=1, save_strategy="no")
arguments = transformers.TrainingArguments("out", report_to=[], disable_tqdm=True, **options)
class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        samples = [{"x": torch.ones(200_000 if number == 9 else 8, 4)} for number in range(12)]
        return self.accelerator.prepare(torch.utils.data.DataLoader(samples))
Trainer(Net(4, 512), arguments, train_dataset=[0] * 12).train()
"""


@needs("transformers")
@pytest.mark.simulated
def test_trainer_has_fetched_past_the_long_sample(small):
    assert_explained(small(LONG_SAMPLE), FULL, ["unusually large", "1 x 200000 x 4"], ["grew"])
