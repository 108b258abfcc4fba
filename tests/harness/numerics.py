"""Jobs whose weights turn to NaN, or only seem about to. The CPU tests and the GPU tests share them."""

import json

# `bad` is 1 for the sample with index 37, which rank 1 gets in its fifth batch, and else 0.
LOOP = """
from accelerate.utils import ProjectConfiguration
given = dict(loss="error", precision="no", accumulation=1, workers=0, first="", each="", then="", sharded=False)
given |= {given}
on_cpu = "ON_GPU" not in os.environ
project = ProjectConfiguration("out", automatic_checkpoint_naming="save_state()" in given["each"], total_limit=1)
a = Accelerator(cpu=on_cpu, mixed_precision=given["precision"], project_config=project,
                gradient_accumulation_steps=given["accumulation"])
set_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)))
exec(given["first"])
if given["sharded"]:
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.init_device_mesh(a.device.type, (2,)))
optimizer = torch.optim.AdamW(model.parameters())
rows = [(row, torch.tensor(float(index == 37))) for index, row in enumerate(torch.randn(128, 8))]
loader = torch.utils.data.DataLoader(rows, batch_size=4, num_workers=given["workers"])
if given["sharded"]:
    optimizer, loader = a.prepare(optimizer, loader)
else:
    model, optimizer, loader = a.prepare(model, optimizer, loader)
forward = torch.compile(model, backend="aot_eager") if given.get("compiled") else model
for number, (features, bad) in enumerate(loader, 1):
    with a.accumulate(model):
        error, bad = forward(features).float().square().mean(), bad.max()
        a.backward(eval(given["loss"]))  # the line
        exec(given.get("before_step", "optimizer.step()"))
        optimizer.zero_grad()
    exec(given["each"])
exec(given["then"])
a.wait_for_everyone()
a.end_training()
"""
IN_LOSS, IN_GRADIENTS = "error / (1 - bad)", "(error * (1 - bad)).sqrt()"
IN_OPTIMIZER = "number == 4 and optimizer.param_groups[0].update(lr=float('nan'))"
CLIP = "a.sync_gradients and a.clip_grad_norm_(model.parameters(), 1.0); optimizer.step()"
# The job's settings, then the origin, its step, and whether rank 1 and its batch are named.
RUINED = {
    "loss": ({"loss": IN_LOSS, "workers": 2}, "loss", 5, True),
    "gradients": ({"loss": IN_GRADIENTS, "before_step": CLIP}, "gradients", 5, True),
    "optimizer": ({"each": IN_OPTIMIZER}, "optimizer", 5, False),
    "accumulation": ({"loss": IN_LOSS, "accumulation": 2}, "loss", 3, True),
    "gradients in accumulation": ({"loss": IN_GRADIENTS, "accumulation": 4}, "gradients", 2, True),
    "FSDP2": ({"loss": IN_LOSS, "sharded": True, "accumulation": 2}, "loss", 3, True),
}
MASK = "model.mask = torch.nn.Parameter(torch.tensor([0, float('-inf')])); "
MASK += "model.register_forward_hook(lambda module, _, out: out * module.mask.softmax(0)[0])"
HANDLED = {
    "skipped": {
        "loss": IN_LOSS,
        "before_step": "a.clip_grad_norm_(model.parameters(), 1).isfinite() and optimizer.step()",
    },
    "mended": {
        "loss": IN_LOSS,
        "before_step": "[p.grad.nan_to_num_(0, 0, 0) for p in model.parameters()]; optimizer.step()",
    },
    "mask": {"first": MASK, "each": "a.save_state()"},
}


def loop(**given):
    return LOOP.format(given=repr(given))


def assert_origin(outcome, origin, step, is_rank_1):
    outcome.assert_finished()
    report = outcome.report
    assert (report["kind"], report["origin"], report["step"]) == ("nonfinite", origin, step), outcome.output
    assert report["suspects"] == [1] * is_rank_1 and not report["fatal"], outcome.output
    assert not is_rank_1 or report["ranks"][1]["indices"] == [36, 37, 38, 39], json.dumps(report)
    assert all(entry["source"].endswith("# the line") for entry in report["ranks"])
