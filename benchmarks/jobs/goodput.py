"""An ordinary Trainer script. It meets each fault of its plan once, at that moment of that step."""

import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

arm, plan = sys.argv[1], json.loads(sys.argv[2])
rank, hangs = int(os.environ["RANK"]), threading.Event()


class Model(torch.nn.Linear):
    def forward(self, features):
        time.sleep(plan["step_seconds"])  # in place of a GPU's work
        time.sleep(3600 * hangs.is_set())
        return {"loss": torch.dropout(super().forward(features), 0.1, True).square().mean()}


def strike(fault):
    Path(f"fault-{fault}").write_text(str(time.monotonic()))
    if fault == "hang":
        hangs.set()
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        os.kill(int(Path("command.pid").read_text()), signal.SIGTERM)


class Faults(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        for step, share, fault, victim in plan["faults"]:
            if step == state.global_step and victim == rank and not Path(f"fault-{fault}").exists():
                threading.Timer(share * plan["step_seconds"], strike, [fault]).start()

    def on_step_end(self, args, state, control, **_):
        if rank == 0:
            print(f"finished step {state.global_step} at {time.monotonic()}", flush=True)


def train():
    torch.manual_seed(0)
    if not torch.distributed.is_initialized():  # on CPU ranks, Trainer does not pass ddp_timeout on
        torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=plan["timeout"]))
    options = {"max_steps": plan["steps"], "save_steps": plan["save_steps"]}
    options |= {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    options |= {"enable_jit_checkpoint": arm == "jit", "save_strategy": "no" if arm == "ravex" else "steps"}
    rows = [{"features": row} for row in torch.randn(16 * plan["steps"], 256)]
    trainer = Trainer(Model(256, 256), TrainingArguments("out", **options), train_dataset=rows, callbacks=[Faults()])
    os.makedirs("out", exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))


if arm == "ravex":
    import ravex

    train = ravex.train_loop(preemption_handler=True, checkpoint_every=plan["save_steps"], backend="torch_save")(train)
train()
