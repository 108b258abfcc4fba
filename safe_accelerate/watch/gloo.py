"""Ends the waits on a gloo group as its own timeout would."""

import contextlib
from datetime import timedelta

import torch

from .channel import Channel

_TAG = 2**30 + 2**20  # of a message that nobody sends


def close(channel: Channel) -> None:
    """When any wait times out, gloo closes the connections of that network interface and fails all that is pending."""
    for interface in range(len(channel.backend.options._devices)):
        with contextlib.suppress(RuntimeError):
            buffer = torch.zeros(1, device="cpu")
            channel.backend.recv_anysource([buffer], _TAG + interface).wait(timedelta(milliseconds=1))
