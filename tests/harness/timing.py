"""A job whose ranks take as long as they are told to, until a file appears."""

JOB = """
from safe_accelerate.timing import stragglers
stragglers.WINDOW_SECONDS = {window}
a = Accelerator(cpu="ON_GPU" not in os.environ)
def spend(seconds):
    torch.cuda._sleep(int(seconds * 1e9)) if a.device.type == "cuda" else time.sleep(seconds)
def load(_):
    time.sleep({data})
    return torch.ones(4)
model = torch.nn.Sequential(torch.nn.Linear(4, 600), torch.nn.Linear(600, 600), torch.nn.Linear(600, 4))  # two buckets
model.register_forward_hook(lambda *_: spend({compute}))
if {sharded}:
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.init_device_mesh(a.device.type, (a.num_processes,)))
optimizer, step = torch.optim.SGD(model.parameters(), lr=0.001), 0
optimizer, model = a.prepare(optimizer), model if {sharded} else a.prepare(model)
for batch in a.prepare(torch.utils.data.DataLoader(range(10**5), collate_fn=load)):
    a.backward(model(batch).square().mean())
    optimizer.step()
    if (step := step + 1) == 3:
        print("running")
    if step % 5 == 0 and a.reduce(torch.tensor(float(os.path.exists("stop")), device=a.device)):
        break
a.end_training()
"""


def job(data="0", compute="0.05", window=10, sharded=False):
    return JOB.format(data=data, compute=compute, window=window, sharded=sharded)


def stop(running):
    (running.folder / "stop").touch()
    (outcome := running.finish()).assert_finished()
    return outcome
