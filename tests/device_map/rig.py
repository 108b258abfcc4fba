"""The two devices of a worker process, and what the checks share."""

import copy
import logging
import os
import tempfile

import torch
from accelerate import dispatch_model
from torch import nn

_RIGS = {
    "virtual": ("vdev:0", "vdev:1"),
    "virtual+cpu": ("cpu", "vdev:0"),
    "cuda": ("cuda:0", "cuda:1"),
    "cuda+cpu": ("cpu", "cuda:0"),
}
NAME = os.environ["PLACEMENT_RIG"]
if NAME.startswith("virtual"):
    from standins import virtual_devices

    virtual_devices.install(count=8)
torch.backends.cudnn.allow_tf32 = False

A, B = map(torch.device, _RIGS[NAME])
FIRST, SECOND = (device.type if device.index is None else device.index for device in (A, B))
GPU = torch.device(B.type, 0)  # where offloaded modules run
TWO = {"a": FIRST, "b": SECOND}
OFFLOADED = {"a": 0, "b": "cpu"}
LAYERS = {  # of `models.llama`
    "model.embed_tokens": FIRST,
    "model.rotary_emb": FIRST,
    "model.layers.0": FIRST,
    "model.layers.1": SECOND,
    "model.norm": SECOND,
    "lm_head": SECOND,
}
OFFLOADED_LAYER = dict.fromkeys(LAYERS, 0) | {"model.layers.1": "cpu"}

said = []
_listener = logging.Handler()
_listener.emit = lambda record: said.append(_listener.format(record))
logging.getLogger("safe_accelerate").addHandler(_listener)


class Net(nn.Module):
    """A module made from a function and its parts; two linear layers, `a` and `b`, unless others are given."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in (parts or {"a": linear(), "b": linear()}).items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def linear():
    return nn.Linear(4, 4)


def chain(net, x):
    return net.b(net.a(x))


def residual(net, x):
    return x + net.b(net.a(x))


def folder():
    return tempfile.mkdtemp(dir=".")


def split(model, device_map=TWO, **options):
    """With the CPU as main device, accelerate computes there and does not offload."""
    options.setdefault("main_device", FIRST)
    return dispatch_model(copy.deepcopy(model), device_map, **options)


def offloaded(model, device_map=OFFLOADED, **options):
    return split(model, device_map, main_device=0, **options)


def reloaded(model, device_map, **options):
    model.eval().save_pretrained(path := folder())
    return type(model).from_pretrained(path, device_map=device_map, **options)


def same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), atol=tolerance, rtol=tolerance)


def same_gradients(spread, whole):
    pairs = zip(spread.named_parameters(), whole.parameters(), strict=True)
    for (name, actual), expected in pairs:
        if expected.grad is not None:
            assert actual.grad is not None, f"{name} has no gradient"
            same(actual.grad, expected.grad)


def agree(spread, whole, device=A, gradients=True):
    """Four calls, because a module's first two are treated with more suspicion than the rest."""
    for _ in range(4):
        x = torch.randn(3, 4)
        actual, expected = spread(x.to(device, copy=True)), whole(x)
        same(actual, expected)
        if gradients:
            actual.square().sum().backward()
            expected.square().sum().backward()
            same_gradients(spread, whole)
    for actual, expected in zip(spread.buffers(), whole.buffers(), strict=True):
        same(actual, expected)


def splits_well(model, device_map=TWO, gradients=True, **options):
    agree(split(model, device_map, **options), model, gradients=gradients)


def offloads_well(model, device_map=OFFLOADED, **options):
    agree(offloaded(model, device_map, **options), model, GPU, gradients=False)
