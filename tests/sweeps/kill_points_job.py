"""Trains for three steps, saves after each, and resumes if it can. The first argument is a plan, as JSON.

In the second save it counts file events, and the rank that the plan names is killed at one of them.
"""

import safe_accelerate  # noqa: F401

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed

plan, rank = json.loads(sys.argv[1]), int(os.environ.get("RANK", 0))
style, on_cpu, STEPS = plan["style"], "ON_GPU" not in os.environ, 3
events, is_counting = 0, False
CHANGES = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir"}


def event(torn=None):
    global events
    events += is_counting
    if is_counting and [rank, events] == plan.get("kill"):
        if torn:
            os.truncate(torn, os.path.getsize(torn) // 2)
        os.write(1, b"FAULT NOW\n")
        os.kill(os.getpid(), signal.SIGKILL)


def audit(name, arguments):
    is_change = name in CHANGES or (name == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if is_change and is_counting and sys._getframe(1).f_code.co_name != "_write_atomic":  # a .pyc file
        event()


def with_events(write):
    """These write from native code. One event comes before, and one leaves half of the file."""

    def wrapper(thing, path, *args, **kwargs):
        event()
        write(thing, path, *args, **kwargs)
        event(torn=path)

    for module in [each for name, each in list(sys.modules.items()) if name.startswith(("accelerate", "safetensors"))]:
        vars(module).update({name: wrapper for name, each in vars(module).items() if each is write})
    return wrapper


def before_save(step):
    global is_counting
    if step == 2:
        time.sleep(plan.get("delays", {}).get(str(rank), 0))
    is_counting = step == 2


def after_save(step):
    global is_counting
    event()
    is_counting = False
    print(f"saved {rank} {step} after {events} events\n", end="")


def batch_of(step):
    """After a restart DDP sums in another order, which changes the bits if three ranks have unlike gradients."""
    own = rank if os.environ["WORLD_SIZE"] == "2" else 0
    return torch.randn(4, 32, generator=torch.Generator().manual_seed(10 * step + own))


def layers(dropout):
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Dropout(dropout))


def loop():
    config = ProjectConfiguration("out", automatic_checkpoint_naming=style == "numbered", total_limit=1)
    accelerator = Accelerator(cpu=on_cpu, project_config=config)
    model = diffusers_model(accelerator) if style == "diffusers" else layers(0.2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    if style == "numbered" and os.path.isdir("out/checkpoints") and os.listdir("out/checkpoints"):
        accelerator.load_state(map_location="cpu")
    elif style == "latest" and os.path.isdir("out/latest"):
        accelerator.load_state("out/latest", map_location="cpu")
    elif numbers := [int(name.split("-")[1]) for name in os.listdir("out") if name.startswith("checkpoint-")]:
        accelerator.load_state(f"out/checkpoint-{max(numbers)}", map_location="cpu")
    start = int(next(iter(optimizer.state.values()), {"step": 0})["step"])
    print(f"began {rank} at {start}\n", end="")
    for step in range(start + 1, STEPS + 1):
        accelerator.backward(model(batch_of(step).to(accelerator.device)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        before_save(step)
        if style != "diffusers":
            accelerator.save_state("out/latest")  # automatic naming ignores the path
        elif accelerator.is_main_process:
            accelerator.save_state(f"out/checkpoint-{step}")
        after_save(step)
    return accelerator, model


def diffusers_model(accelerator):
    """It has no dropout, since a save on the main rank alone keeps no other rank's RNG state."""
    from diffusers.configuration_utils import ConfigMixin, register_to_config
    from diffusers.models.modeling_utils import ModelMixin

    class Model(ModelMixin, ConfigMixin):
        config_name = "config.json"

        @register_to_config
        def __init__(self, dropout=0.0):
            super().__init__()
            self.body = layers(dropout)

        def forward(self, features):
            return self.body(features)

    def save(models, weights, folder):
        accelerator.unwrap_model(models[0]).save_pretrained(os.path.join(folder, "unet"))
        weights.pop()

    def load(models, folder):
        weights = safetensors.torch.load_file(Path(folder, "unet", "diffusion_pytorch_model.safetensors"))
        accelerator.unwrap_model(models.pop()).load_state_dict(weights)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return Model()


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = layers(0.2)

        def forward(self, features):
            return {"loss": self.body(features).square().mean()}

    class Callback(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            print(f"began {rank} at {state.global_step}\n", end="")

        def on_step_end(self, args, state, control, **_):
            before_save(state.global_step)

        def on_save(self, args, state, control, **_):
            after_save(state.global_step)

    options = {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1, "per_device_train_batch_size": 2}
    options |= {"use_cpu": on_cpu, "report_to": [], "disable_tqdm": True, "ddp_find_unused_parameters": False}
    rows = [{"features": row} for row in torch.randn(64, 32)]
    made = Trainer(Model(), TrainingArguments("out", **options), train_dataset=rows, callbacks=[Callback()])
    made.train(resume_from_checkpoint=get_last_checkpoint("out"))
    return made.accelerator, made.model


os.makedirs("out", exist_ok=True)
set_seed(0)
torch.save = with_events(torch.save)
with_events(safetensors.torch.save_file)
sys.addaudithook(audit)
accelerator, model = trainer() if style == "Trainer" else loop()
bits = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
print(f"checksum {rank} {hashlib.sha256(bits).hexdigest()}\n", end="")
accelerator.wait_for_everyone()
accelerator.end_training()
