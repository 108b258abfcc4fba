"""A script that knows nothing of us: `unedited_job.py trainer|loop FAULTS`. It logs each step to steps.log.

FAULTS is JSON that maps a step to the source that the last rank runs before it, in one attempt only.
"""

import hashlib
import json
import os
import signal  # noqa: F401
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

STEPS = 20
shape, faults = sys.argv[1], json.loads(sys.argv[2])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
on_cpu = "ON_GPU" not in os.environ


def before_step(done):
    if (source := faults.get(str(done))) and rank == size - 1 and not Path(f"met-{done}").exists():
        Path(f"met-{done}").touch()
        time.sleep(0.6)  # The other ranks come to their next collective, and the watchdogs see the step.
        print("FAULT NOW", flush=True)
        exec(source)


def after_step(done):
    if rank == size - 1:
        with open("steps.log", "a") as log:
            print(done, file=log)


class Model(torch.nn.Linear):
    def forward(self, features):
        return {"loss": super().forward(features + torch.rand(8).to(features.device)).square().mean()}


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Steps(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            before_step(state.global_step)

        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    settings = {"use_cpu": on_cpu, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2}
    settings |= {"max_steps": STEPS, "save_steps": 5, "save_total_limit": 2, "dataloader_pin_memory": False}
    settings |= json.loads(os.environ.get("ARGUMENTS", "{}"))
    trainer = Trainer(model, TrainingArguments("out", **settings), train_dataset=rows, callbacks=[Steps()])
    trainer.train()
    return trainer.accelerator


def with_a_loop():
    a = Accelerator(cpu=on_cpu)
    loader = torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True)
    wrapped, optimizer, loader = a.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    if done := max((int(each.name.split("-")[1]) for each in Path("out").glob("checkpoint-*")), default=0):
        a.load_state(f"out/checkpoint-{done}", **{"map_location": "cpu"} if on_cpu else {})
    for batch in a.skip_first_batches(loader, done):
        if done == STEPS:
            break
        before_step(done)
        a.backward(loss := wrapped(**batch)["loss"])
        loss.item()
        optimizer.step()
        optimizer.zero_grad()
        after_step(done := done + 1)
        if done % 5 == 0:
            a.save_state(f"out/checkpoint-{done}")
    return a


set_seed(0)
model, rows = Model(8, 8), [{"features": row} for row in torch.randn(100, 8)]
accelerator = with_trainer() if shape == "trainer" else with_a_loop()
bits = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
print(f"checksum {rank} {hashlib.sha1(bits).hexdigest()}\n", end="", flush=True)
accelerator.wait_for_everyone()
accelerator.end_training()
