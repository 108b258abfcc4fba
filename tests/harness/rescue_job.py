"""A job that resumes from its newest checkpoint. Its settings are JSON in argv[1].

`fault` is [where, step, rank, source]: that rank runs the source there, in the attempt that began at step 0.
"""

import safe_accelerate

import ctypes, hashlib, json, multiprocessing, os, random, signal, sys, time  # noqa: E401, F401
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import set_seed

given = {"steps": 24, "every": 10, "accumulation": 1, "workers": 0, "evaluation": 2, "pause": 0.0, "fault": None}
given |= {"trainer": False, "gpu": False, "sharded": False, "precision": "no", "sync": False, "first": "", "more": {}}
given = SimpleNamespace(**given | json.loads(sys.argv[1]))
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
began = done = max((int(each.name.split("-")[1]) for each in Path("out").glob("checkpoint-*")), default=0)
has_failed = bool(began) or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def say(text):
    os.write(1, f"{text}\n".encode())


def terminate():
    """This rank and its workers."""
    os.killpg(0, signal.SIGTERM)


def at(where):
    global has_failed
    if given.fault and not has_failed and given.fault[:2] == [where, done] and given.fault[2] in (rank, "all"):
        has_failed = True
        say("FAULT NOW")
        exec(given.fault[3], globals())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))

    def forward(self, features):
        at("forward" if self.training else "evaluation")
        time.sleep(given.pause)
        if self.training:  # from all three generators, on the host, since simulated GPUs draw late
            features = features + (torch.rand(16) + random.random() + np.random.rand()).to(features.device)
        return {"loss": self.body(features).float().square().mean()}


def finish(model):
    values = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    bits = b"".join(each.detach().cpu().numpy().tobytes() for each in values)
    say(f"checksum {rank} {hashlib.sha256(bits).hexdigest()[:16]}")
    if size > 1:
        dist.barrier()
        dist.destroy_process_group()


def shard_on_cpu():
    """accelerate's plugin gives DDP on CPU ranks unless it is set afterwards."""
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    a.state.distributed_type = PartialState().distributed_type = type(a.distributed_type).FSDP
    a.state.fsdp_plugin = plugin()


def plugin():
    return FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")


def loop():
    global a, done, optimizer
    loaders = DataLoaderConfiguration(use_seedable_sampler=True)
    options = {"gradient_accumulation_steps": given.accumulation, "mixed_precision": given.precision}
    options |= {"fsdp_plugin": plugin()} if given.sharded and given.gpu else {}
    a = Accelerator(cpu=not given.gpu, dataloader_config=loaders, **options)
    if given.sharded and not given.gpu:
        shard_on_cpu()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    seeded = {"generator": torch.Generator(), "num_workers": given.workers}  # so an epoch's start draws no global seed
    train = torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True, **seeded)
    held_out = torch.utils.data.DataLoader(rows[: given.evaluation * size], generator=torch.Generator())
    wrapped, optimizer, schedule, train, held_out = a.prepare(model, optimizer, schedule, train, held_out)
    assert given.sharded == hasattr(next(model.parameters()), "full_tensor")
    set_seed(1, device_specific=True)
    if done:
        a.load_state(f"out/checkpoint-{done}", **{} if given.gpu or given.sharded else {"map_location": "cpu"})

    @safe_accelerate.on_rescue
    def save():
        globals()["at"]("save")  # Named plainly, the faults' variables would count as state that the save reads.
        a.save_state(f"out/checkpoint-{done}")

    exec(given.first, globals())
    while done < given.steps:
        epoch, skipped = divmod(done * given.accumulation, len(train))
        train.set_epoch(epoch)
        for batch in a.skip_first_batches(train, skipped):
            with a.accumulate(wrapped):
                a.backward(loss := wrapped(**batch)["loss"])
                at("backward")
                if given.sync:
                    loss.item()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if a.sync_gradients:
                done += 1
                at("step")
                if done % 7 == 0:
                    evaluate(wrapped, held_out)
                if done % given.every == 0:
                    save()
            if done == given.steps:
                break


@torch.no_grad()
def evaluate(wrapped, held_out):
    wrapped.eval()
    for batch in held_out:
        a.gather(wrapped(**batch)["loss"]).tolist()
    wrapped.train()


def with_trainer():
    import transformers

    global a, trainer

    class Places(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            set_seed(1, device_specific=True)
            exec(given.first, globals())
            say("training")

        def on_pre_optimizer_step(self, args, state, control, **_):
            at("backward")

        def on_save(self, args, state, control, **_):
            if state.is_world_process_zero:
                Path(f"out/checkpoint-{state.global_step}/extra").touch()

        def on_step_end(self, args, state, control, **_):
            global done
            done = state.global_step
            at("step")
            if rank == 0:
                say(f"finished step {done}")

    class Own(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            globals()["at"]("save")
            super().save_model(*args, **kwargs)

    options = {"max_steps": given.steps, "save_steps": given.every, "per_device_train_batch_size": 2, "report_to": []}
    options |= {"eval_strategy": "steps", "eval_steps": 7, "per_device_eval_batch_size": 1, "disable_tqdm": True}
    options |= {"gradient_accumulation_steps": given.accumulation, "dataloader_num_workers": given.workers}
    options |= {"use_cpu": not given.gpu, "learning_rate": 0.01, "fp16": given.precision == "fp16"}
    options |= {"dataloader_pin_memory": False, "ddp_find_unused_parameters": False, "optim": "adamw_torch"}
    options |= {"fsdp": "full_shard", "fsdp_config": {"version": 2}} if given.sharded else {}
    arguments = transformers.TrainingArguments("out", **options | given.more)
    trainer = Own(model, arguments, None, rows, rows[: given.evaluation * size], callbacks=[Places()])
    a = trainer.accelerator
    trainer.train(resume_from_checkpoint=f"out/checkpoint-{done}" if done else None)


multiprocessing.set_start_method("fork", force=True)  # Any other worker would run this whole script again.
torch.manual_seed(0)
model, rows = Model(), [{"features": row} for row in torch.randn(96, 16)]
if rank == 0:
    say(f"began at step {began}")
try:
    with_trainer() if given.trainer else loop()
except Exception:
    say("the script saw an error")
    raise
finally:
    say(f"finally on {rank}")
finish(model)
