"""What is timed. Importing this starts the job."""

import safe_accelerate  # noqa: F401

import os

import accelerate.optimizer
import torch
import torch.distributed as dist
from accelerate import Accelerator
from diffusers import UNet2DModel

if "TORCH_DISTRIBUTED_DEBUG" in os.environ:
    dist.set_debug_level_from_env()  # torch was imported before this rank was forked
    dist.Logger.set_construction_data_and_log = lambda *_: None  # it segfaults under DETAIL on a CPU build

accelerator = Accelerator(cpu=True)
accelerate.optimizer.is_lomo_available = lambda: False  # We spare a step this search, which would hide our own cost.
torch.manual_seed(0)
blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
unet = UNet2DModel(8, 1, 1, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=8, **blocks)
model, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()))
small, gradients = torch.ones(8), [torch.ones(1 + number % 50) for number in range(1400)]


def batches(pixels=8):
    rows = list(zip(torch.randn(4096, 1, pixels, pixels), torch.randint(1000, (4096,)), strict=True))
    return iter(accelerator.prepare(torch.utils.data.DataLoader(rows * 64, batch_size=32)))


def step(source=batches()):  # noqa: B008
    images, times = next(source)
    accelerator.backward((model(images, times).sample - images).square().mean())
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def step_with_reduces():
    step()
    for gradient in gradients:
        accelerator.reduce(gradient)


WORKLOADS = {
    "training step": step,
    "barrier": accelerator.wait_for_everyone,
    "small gather": lambda: accelerator.gather(small),
    "step with 1,400 reduce calls": step_with_reduces,
}
# The same collectives with nothing round them, not even the debug switches' checks.
bare = getattr(dist.group.WORLD._get_backend(small.device), "wrapped_pg", dist.group.WORLD)
gathered = [[torch.empty(8) for _ in range(accelerator.num_processes)]]
BARE = {"barrier": lambda: bare.barrier().wait(), "small gather": lambda: bare.allgather(gathered, [small]).wait()}
