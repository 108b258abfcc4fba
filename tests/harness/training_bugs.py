"""Loops that cannot learn as written, their mended forms, and their healthy look-alikes. Each runs on CPUs and GPUs."""

from typing import NamedTuple

JOB = """
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader, Dataset
ON_CPU = "ON_GPU" not in os.environ
def begin(**options):
    global a, model
    a = Accelerator(cpu=ON_CPU, **options)
    set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)).to(a.device)
def rows():
    return torch.randn(8, 4, device=a.device)
def loss(batch=None):
    return (model(rows() if batch is None else batch) - 3).square().mean()
def train(*optimizers, steps=6):
    for _ in range(steps):
        a.backward(loss())
        for each in optimizers:
            each.step(), each.zero_grad()
def batches(count):
    return a.prepare(DataLoader(torch.linspace(0, 1, 8 * count * a.num_processes).view(-1, 4), 2))
def shard():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=init_device_mesh(a.device.type, (a.num_processes,)))
{}
a.wait_for_everyone()
a.end_training()
"""


class Bug(NamedTuple):
    source: str  # in which `MENDED` follows the report's advice
    says: str
    ranks: int = 1
    kind: str = "training_bug"

    def job(self, is_mended=False):
        source = self.source.replace("# culprit", "") if is_mended else self.source
        return JOB.format(f"MENDED = {is_mended}\n{source}")


STALE = """
begin()
def change():
    {change}
MENDED and change()
optimizer = AdamW(model.parameters(), lr=0.01)  # culprit
MENDED or change()
{prepare}
train(optimizer)
"""
PREPARE = "model, optimizer = a.prepare(model, optimizer)"
ADAPTER = "model.requires_grad_(False).add_module('adapter', nn.Linear(2, 2, device=a.device))"
ACCUMULATE = """
begin(gradient_accumulation_steps=4)
model, optimizer = a.prepare(model, SGD(model.parameters(), lr=0.01))
loader = batches(5)
for batch in (each for _ in range(4) for each in loader):
    with a.accumulate(model):
        MENDED or {clear}  # culprit
        a.backward(loss(batch))
        optimizer.step()
        MENDED and optimizer.zero_grad()
"""
BY_HAND = """
begin()
model, optimizer = a.prepare(model, SGD(model.parameters(), lr=0.01))
for number, batch in enumerate(batches(14)):
    a.backward(loss(batch))
    if number % 3 == 0:
        a.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    if number % 3 == 0 or not MENDED:
        optimizer.zero_grad()  # culprit
"""
SCALER = """
begin()
model = a.prepare(model)
optimizer, scaler = {optimizer}, torch.amp.GradScaler(a.device.type)
for _ in range(4):
    a.backward(scaler.scale(loss()))
    MENDED and scaler.unscale_(optimizer)
    nn.utils.{clip}(model.parameters(), {limit})  # culprit
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
"""
SCHEDULE = """
begin()
optimizer, length = SGD(model.parameters(), lr=0.01), 40 * (a.num_processes if MENDED else 1)
model, optimizer, schedule = a.prepare(model, optimizer, {schedule})
for _ in {steps}:
    train(optimizer, steps=1)
    schedule.step()  # culprit
"""
BAR = """
from tqdm import tqdm
begin()
optimizer = SGD(model.parameters(), lr=0.01)
schedule = lr_scheduler.PolynomialLR(optimizer, 1000 * (a.num_processes if MENDED else 1))
model, optimizer, schedule = a.prepare(model, optimizer, schedule)
bar = tqdm(total=1000, disable=rank > 0)
for _ in range(10):
    train(optimizer, steps=1)
    schedule.step()  # culprit
    bar.update()
"""
GENERATED = """
begin()
class Drawn(Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return {"mask": torch.ones(4), "rows": torch.randn(4)}
model, optimizer, loader = a.prepare(model, SGD(model.parameters(), lr=0.01), DataLoader(Drawn(), 4, shuffle=True))
set_seed(1, device_specific=MENDED)
for batch in loader:  # culprit
    a.backward(loss(batch["rows"] * batch["mask"]))
    optimizer.step(), optimizer.zero_grad()
"""
LOAD = """
begin()
weights = {{{name}: value + 1 for name, value in model.state_dict().items()}}
if MENDED:
    weights = {{name.replace("_orig_mod.", "").removeprefix("module."): value for name, value in weights.items()}}
(model if MENDED else {into}).load_state_dict(weights, strict=False)  # culprit
{then}
"""
THEN_TRAIN = "model, optimizer = a.prepare(model, SGD(model.parameters(), lr=0.01)); train(optimizer)"


def schedule(text, steps="range(40)"):
    return SCHEDULE.format(schedule=text, steps=steps)


BUGS = {
    "an adapter after the optimizer": Bug(
        STALE.format(change=ADAPTER, prepare=PREPARE), "adapter.weight and 1 more parameter get gradients but", 2
    ),
    "a new head, and an optimizer that is not prepared": Bug(
        STALE.format(change="model[1] = nn.Linear(8, 3, device=a.device)", prepare="model = a.prepare(model)"),
        "holds 2 tensors that the model no longer has",
    ),
    "an adapter in mid-run, with torch's own backward": Bug(
        f"""
begin()
model, optimizer = a.prepare(model, AdamW(model.parameters()))  # culprit
for step in range(24):
    step == 9 and {ADAPTER}
    loss().backward(), optimizer.step(), model.zero_grad()
""",
        "holds only frozen weights",
    ),
    "sharding after the optimizer": Bug(
        STALE.format(change="shard()", prepare="optimizer = a.prepare(optimizer)"), "0.weight and 3 more parameters", 2
    ),
    "zero_grad opens accumulate": Bug(
        ACCUMULATE.format(clear="optimizer.zero_grad()"), "3 of the 4 backward passes", 2
    ),
    "the model's zero_grad": Bug(ACCUMULATE.format(clear="model.zero_grad(set_to_none=False)"), "(seen on 1.weight)"),
    "accumulating by hand": Bug(BY_HAND, "2 of the 3"),
    "zero_grad before the step": Bug(
        """
begin()
model, optimizer = a.prepare(model, SGD(model.parameters(), lr=0.01))
for _ in range(4):
    a.backward(loss())
    MENDED or optimizer.zero_grad()  # culprit
    optimizer.step(), optimizer.zero_grad()
""",
        "nothing is learned",
    ),
    "a scaled norm": Bug(
        SCALER.format(optimizer="SGD(model.parameters(), lr=0.1)", clip="clip_grad_norm_", limit=1.0),
        "a limit of 1 acts as a limit of 1.5e-05",
        2,
    ),
    "scaled values": Bug(
        SCALER.format(optimizer="a.prepare(AdamW(model.parameters()))", clip="clip_grad_value_", limit=5),
        "the loss scale of 65,536",
    ),
    "a linear schedule": Bug(schedule("lr_scheduler.LinearLR(optimizer, 1.0, 0.0, length)"), "ended after 20", 2),
    "a warm-up and a cosine": Bug(
        schedule(
            "lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=4), "
            "lr_scheduler.CosineAnnealingLR(optimizer, length - 4)], [4])"
        ),
        "ended after 20",
        2,
    ),
    "one cycle": Bug(schedule("lr_scheduler.OneCycleLR(optimizer, 0.01, length)"), "ended after 20", 2),
    "the script's own function": Bug(
        schedule("lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / length))"), "learning rate of 0", 2
    ),
    "a progress bar of the schedule's length": Bug(BAR, "will end at step 500 of 1,000", 2),
    "generated samples": Bug(GENERATED, "every rank trains on the same samples", 2, "data_mismatch"),
    "a file with prefixes": Bug(
        LOAD.format(name="'module._orig_mod.' + name", into="model", then=THEN_TRAIN),
        "skipped 4 of the 4 tensors",
        2,
        "checkpoint_fault",
    ),
    "a wrapped model that is not trained": Bug(
        LOAD.format(name="name", into="(wrapped := a.prepare(model))", then=""),
        "it was given 0.weight, and the model has module.0.weight",
        2,
        "checkpoint_fault",
    ),
    "a cast and an adapter after the load": Bug(
        LOAD.format(name="'module.' + name", into="model", then="model = nn.Sequential(model.half())"),
        "skipped 4 of the 4",
        kind="checkpoint_fault",
    ),
    "one compiled part": Bug(
        LOAD.format(name="name.replace('1.', '1._orig_mod.')", into="model", then=""),
        "skipped 2 of the 4",
        kind="checkpoint_fault",
    ),
}

HEALTHY = {
    "a head alone is trained, beside idle optimizers": """
begin()
critic, unused = nn.Linear(5, 5), nn.Linear(3, 3)
optimizers = SGD(model[1].parameters(), 0.01), SGD(critic.parameters(), 0.01), SGD(unused.parameters(), 0.01)
model, critic, *optimizers = a.prepare(model, critic, *optimizers)
train(*optimizers)
""",
    "a layer is left out, and a head of the script's own begins late": """
begin()
head = nn.Linear(8, 8)
model, optimizer = a.prepare(model, AdamW([*model[1].parameters(), *head.parameters()]))
train(optimizer)
""",
    "LBFGS, and gradients that are put back": """
begin()
model, optimizer = a.prepare(model, torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=4))
def closure():
    optimizer.zero_grad(), a.backward(value := loss())
    return value
for _ in range(4):
    optimizer.step(closure)
a.free_memory()
model, optimizer = a.prepare(model, SGD(model.parameters(), lr=0.01))
for _ in range(4):
    a.backward(loss())
    kept = [each.grad.clone() for each in model.parameters()]
    optimizer.zero_grad()
    for weight, gradient in zip(model.parameters(), kept):
        weight.grad = gradient
    a.clip_grad_norm_(model.parameters(), 1), optimizer.step(), optimizer.zero_grad()
""",
    "master weights": """
begin()
masters = [nn.Parameter(each.detach().clone()) for each in model.parameters()]
model, optimizer = a.prepare(model), SGD(masters, lr=0.0)
for _ in range(6):
    a.backward(loss())
    for master, weight in zip(masters, model.parameters()):
        master.grad = weight.grad
    optimizer.step(), optimizer.zero_grad(), model.zero_grad()
""",
    "weights that are updated by hand": """
begin()
model[0].requires_grad_(False)
model, optimizer = a.prepare(model, SGD(model[0].parameters(), lr=0.01))
for _ in range(6):
    train(optimizer, steps=1)
    model[1].weight.data -= 0.01 * model[1].weight.grad
""",
    "a GAN": """
begin()
critic = nn.Linear(2, 1)
model, critic, *optimizers = a.prepare(model, critic, SGD(model.parameters(), 0.01), SGD(critic.parameters(), 0.01))
for batch in batches(8):
    for optimizer in optimizers:
        model.zero_grad(), critic.zero_grad()
        a.backward(critic(model(batch)).mean())
        optimizer.step()
""",
    "a critic that waits for its turn": """
begin()
critic = nn.Linear(2, 1)
model, critic, first, second = a.prepare(model, critic, SGD(model.parameters(), 0.01), SGD(critic.parameters(), 0.01))
for batch in batches(8):
    a.backward(critic(model(batch)).mean())
    second.zero_grad(), second.step(), first.step(), first.zero_grad()
""",
    "adversarial training": """
begin()
model, optimizer = a.prepare(model, SGD(model.parameters(), lr=0.01))
for batch in batches(8):
    a.backward(loss(batch.requires_grad_()))
    model.zero_grad()
    a.backward(loss(batch + batch.grad.sign()))
    optimizer.step(), optimizer.zero_grad()
""",
    "gradient surgery": """
begin()
model, optimizer = a.prepare(model, SGD(model.parameters(), lr=0.01))
tasks = iter(batches(18))
for _ in range(6):
    kept = []
    for task in range(3):
        optimizer.zero_grad()
        a.backward(loss(next(tasks)))
        kept.append([each.grad.clone() for each in model.parameters()])
    for weight, gradients in zip(model.parameters(), zip(*kept)):
        weight.grad.data.copy_(sum(gradients))
    optimizer.step()
""",
    "a slow optimizer beside one that is not prepared": """
begin()
model, slow, fast = *a.prepare(model, SGD(model[0].parameters(), 0.01)), SGD(model[1].parameters(), 0.01)
for number, batch in enumerate(batches(16), 1):
    a.backward(loss(batch))
    fast.step(), number % 3 or slow.step(), model.zero_grad()
""",
    "a limit that is scaled too": "MENDED = False"
    + SCALER.format(
        optimizer="SGD(model.parameters(), lr=0.1)", clip="clip_grad_norm_", limit="0.001 * scaler.get_scale()"
    ).replace("# culprit", ""),
    "a second try, a part, and a model that is dropped": """
begin()
weights = {"module." + name: value + 1 for name, value in model.state_dict().items()}
nn.Sequential(nn.Linear(4, 8)).load_state_dict(weights, strict=False)
if model.load_state_dict(weights, strict=False).missing_keys:
    model[0].weight.data.copy_(weights["module.0.weight"])
with torch.device("meta"):
    nn.Sequential(nn.Linear(4, 8)).load_state_dict(weights, strict=False, assign=True)
model.load_state_dict({"1.bias": torch.ones(2), "other": torch.ones(2)}, strict=False)
"""
    + THEN_TRAIN,
}
HEALTHY_ON_TWO = {
    "a schedule and a bar that are sized before prepare, with padded epochs": """
from tqdm import tqdm
begin()
loader, optimizer = DataLoader(torch.linspace(0, 1, 40).view(-1, 4), 2), SGD(model.parameters(), lr=0.01)
schedule, bar = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 9 * len(loader)), tqdm(total=9 * len(loader))
model, optimizer, schedule, loader = a.prepare(model, optimizer, schedule, loader)
for batch in (each for _ in range(9) for each in loader):
    a.backward(loss(batch))
    optimizer.step(), schedule.step(), optimizer.zero_grad(), bar.update()
""",
    "a warm-up, a late start, and one part that stops early": """
begin()
optimizers = [SGD([each], lr=0.01) for each in model.parameters()]
schedules = [lr_scheduler.LinearLR(optimizers[0], 1e-12, 1.0, 10)]
for optimizer, rate in zip(optimizers[1:], (lambda step: float(step > 30), lambda step: float(step < 20))):
    schedules.append(lr_scheduler.LambdaLR(optimizer, rate))
model, optimizers, schedules = a.prepare(model), list(map(a.prepare, optimizers)), a.prepare(*schedules)
for _ in range(40):
    train(*optimizers, steps=1), [each.step() for each in schedules]
""",
    "one cycle for each fold, and then a cosine with many cycles": """
begin()
for kind, *arguments in [(lr_scheduler.OneCycleLR, 0.01, 40)] * 2 + [(lr_scheduler.CosineAnnealingLR, 8)]:
    optimizer = SGD(model.parameters(), lr=0.01)
    model, optimizer, schedule = a.prepare(model, optimizer, kind(optimizer, *arguments))
    for _ in range(20):
        train(optimizer, steps=1), schedule.step()
""",
    "equal prompts with other completions": """
begin()
loader = DataLoader(torch.arange(64.0).view(-1, 4).repeat_interleave(4, 0) / 64, 2)
model, optimizer, loader = a.prepare(model, SGD(model.parameters(), lr=0.01), loader)
for prompts in loader:
    a.backward(loss(prompts + torch.randn_like(prompts)))
    optimizer.step(), optimizer.zero_grad()
""",
}


def assert_named(outcome, bug):
    outcome.assert_finished()
    assert outcome.report["kind"] == bug.kind and bug.says in outcome.report["summary"], outcome.output
