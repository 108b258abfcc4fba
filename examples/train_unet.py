"""Trains a small diffusion model on scikit-learn's handwritten digits. Only the first import is ours."""

import safe_accelerate  # noqa: F401

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--images", type=int, default=1536, help="how many to train on")
parser.add_argument("--save-every", type=int, help="the steps between two checkpoints")
parser.add_argument("--bug", action="store_true", help="look at the validation data on the main rank alone")
parser.add_argument("--kill", type=int, help="the step at which the main rank is killed, in the first attempt")
options = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0, device_specific=True)

images = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
train_loader = DataLoader(images[: options.images], batch_size=32, shuffle=True)
valid_loader = DataLoader(images[-256:], batch_size=128, shuffle=True)
model = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=8,
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
)
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
model, optimizer, train_loader, valid_loader = accelerator.prepare(model, optimizer, train_loader, valid_loader)


def denoising_loss(network, batch):
    noise = torch.randn_like(batch)
    times = torch.randint(scheduler.config.num_train_timesteps, (len(batch),), device=batch.device)
    return F.mse_loss(network(scheduler.add_noise(batch, noise, times), times).sample, noise)


done = resumed_at = max((int(each.suffix[1:]) for each in Path().glob("checkpoint.*")), default=0)
if done:
    accelerator.load_state(f"checkpoint.{done}", map_location="cpu")
    accelerator.print(f"resuming after step {done}", flush=True)

for epoch in range(done // len(train_loader) + 1, options.epochs + 1):
    skipped = done % len(train_loader)
    for step, batch in enumerate(accelerator.skip_first_batches(train_loader, skipped), skipped + 1):
        if done == options.kill and not resumed_at and accelerator.is_main_process:
            os.kill(os.getpid(), signal.SIGKILL)
        loss = denoising_loss(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        done += 1
        if options.save_every and done % options.save_every == 0:
            accelerator.save_state(f"checkpoint.{done}")
        if step % 8 == 0:
            mean = accelerator.gather(loss.detach()).mean()
            accelerator.print(f"epoch {epoch}  step {step:2}/{len(train_loader)}  loss {mean:.3f}", flush=True)

    accelerator.print(f"epoch {epoch}  validating", flush=True)
    if accelerator.is_main_process or not options.bug:
        batch = next(iter(valid_loader))
        with torch.no_grad():
            accelerator.print(f"epoch {epoch}  validation loss {denoising_loss(model.module, batch):.3f}", flush=True)
    accelerator.wait_for_everyone()

state = [*model.state_dict().values(), torch.get_rng_state()]
checksum = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in state)).hexdigest()
print(f"rank {accelerator.process_index}: weights and RNG state {checksum[:16]}\n", end="", flush=True)
accelerator.end_training()
