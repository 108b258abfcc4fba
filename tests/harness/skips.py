"""Loops in which rank 1 skips something, for the CPU and GPUs alike. With MENDED set, each follows its advice."""

_START = """
a, is_mended = Accelerator(cpu="ON_GPU" not in os.environ), "MENDED" in os.environ
ones = lambda *shape: torch.ones(shape, device=a.device)
"""
_DDP = """
model = torch.nn.Linear(4, 4)
model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
"""
# The blocks are of one size and are called from one line, so that only their names tell them apart.
BLOCK = f"""{_START}
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
class Model(torch.nn.ModuleDict):
    def forward(self, x, has_image):
        for name, block in self.items():
            if (is_used := has_image or name != "vision") or is_mended:
                x = x + block(x) * is_used
        return x.sum()
model = Model({{name: torch.nn.Linear(12, 12, device=a.device) for name in ("vision", "decoder")}})
mesh = init_device_mesh(a.device.type, (a.num_processes,))
for module in (*model.values(), model):
    fully_shard(module, mesh=mesh)
for step in range(8):
    a.backward(model(ones(2, 12), (step, rank) != (3, 1)))
a.wait_for_everyone()
a.end_training()
"""
COUNT = f"""{_START}{_DDP}
first = [0 if rank == 1 else 3]
if is_mended:
    __import__("accelerate").utils.broadcast_object_list(first)
for step in range(first[0] + 1, 12):
    a.backward(model(ones(4)).sum())
    if step % 5 == 0:
        a.gather(ones(1)).tolist()
a.end_training()
"""
STEP = f"""{_START}{_DDP}
for step in range(70):
    a.backward(model(ones(4)).sum())
    is_spike = ones(1) * (rank == 1 and step in {{steps}})
    if not (a.reduce(is_spike) if is_mended else is_spike):
        optimizer.step()
    optimizer.zero_grad()
a.wait_for_everyone()
a.end_training()
"""


def assert_block_is_named(outcome):
    outcome.assert_stopped("collective_mismatch", [1])
    assert "Rank 1 gathered the shards of `decoder` where ranks 0, 2 gathered those of `vision`" in str(outcome.report)


def assert_count_is_named(outcome):
    assert not outcome.hung and outcome.report["kind"] == "collective_mismatch", outcome.output
    advice = outcome.report["advice"]
    assert "Rank 1 did not come to gather" in advice and "`if step % 5 == 0:`" in advice and "alone" not in advice


def assert_step_is_named(outcome):
    outcome.assert_finished()
    assert outcome.report["suspects"] == [1] and "Rank 1 took fewer optimizer steps" in outcome.report["advice"]
