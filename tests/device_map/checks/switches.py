"""Turning the feature off."""

import contextlib

import pytest
import torch

import safe_accelerate
from device_map.rig import (
    A,
    Net,
    agree,
    chain,
    offloaded,
    residual,
    said,
    split,
)


@contextlib.contextmanager
def _configured(**settings):
    safe_accelerate.settings.load(**settings)
    safe_accelerate.install()
    try:
        yield
    finally:
        safe_accelerate.settings.load(**dict.fromkeys(settings))
        safe_accelerate.install()


def _fails_as_upstream(spread):
    with pytest.raises(RuntimeError, match="same device") as caught:
        spread(torch.ones(3, 4, device=A))
    assert type(caught.value) is RuntimeError


def says_nothing_while_disabled():
    whole = Net(residual)
    spread = split(whole)
    with _configured(disable="device_map"):
        _fails_as_upstream(spread)
        _fails_as_upstream(split(whole))
    assert not said
    agree(spread, whole)


def says_but_does_not_repair_under_observe():
    with _configured(observe=True):
        _fails_as_upstream(split(Net(residual)))
        _fails_as_upstream(split(Net(chain)).to(A))
        assert offloaded(Net(lambda net, x: [net.b.weight.sum().is_meta]))(torch.ones(4)) == [True]
    assert len(said) == 3
    assert all("Full report" in message for message in said)
    assert "b.weight" in said[2]


def keeps_a_model_with_no_map_untouched():
    model = Net(lambda net, x: torch.overrides.has_torch_function((x,)))
    attributes = set(vars(model))
    assert not model(torch.ones(4))
    assert set(vars(model)) == attributes
