"""Nested arguments, and what a child does to them."""

import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from types import SimpleNamespace

import torch
from torch import nn

from device_map.rig import A, B, Net, linear, said, same, split, splits_well

Pair = namedtuple("Pair", "x other")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    other: object = None


@dataclasses.dataclass
class State:
    x: torch.Tensor
    other: object = None


def _parent(body, child):
    return Net(body, a=linear(), b=Net(child, a=linear()))


def _through(box, unbox):
    splits_well(_parent(lambda net, x: net.b(box(net.a(x))), lambda net, held: net.a(unbox(held)) + unbox(held)))


def keeps_tuples_lists_and_dicts():
    _through(lambda x: OrderedDict(key=[Pair(x, 1)]), lambda held: held["key"][0].x)


def keeps_model_outputs():
    from diffusers.models.unets.unet_2d import UNet2DOutput
    from transformers.modeling_outputs import BaseModelOutput

    _through(lambda x: BaseModelOutput(last_hidden_state=x), lambda held: held.last_hidden_state + held[0])
    _through(lambda x: UNet2DOutput(sample=x), lambda held: held.sample + held["sample"])


def repairs_a_defaultdict():
    _through(lambda x: defaultdict(int, x=x), lambda held: held["x"] + held["missing"])


def repairs_dataclasses():
    _through(lambda x: Frozen(x, State(x, [x])), lambda held: held.x + held.other.other[0])


def repairs_a_dataclass_by_moving_it_on_two():
    spread = split(
        _parent(lambda net, x: net.b(Frozen(x, [x])), lambda net, held: (held.x.device, held.other[0].device))
    )
    assert spread(torch.ones(4, device=A)) == (B, B)


def repairs_a_dataclass_that_holds_itself():
    def loop(x):
        state = State(x)
        state.other = state
        return state

    _through(loop, lambda held: held.x + held.other.x)


def repairs_any_other_object():
    _through(lambda x: SimpleNamespace(x=x), lambda held: held.x)
    _through(lambda x: SimpleNamespace(layers=[{"x": x}]), lambda held: held.layers[0]["x"])


def repairs_a_cache_that_turns_up_late_on_another_device():
    def child(net, x, cache):
        cache.layers[0].keys = torch.cat([cache.layers[0].keys, net.a(x)])
        return cache.layers[0].keys

    whole, x = _parent(lambda net, x, cache: net.b(net.a(x), cache=cache), child), torch.randn(3, 4)
    spread = split(whole, skip_keys="cache")
    for device in [B] * 4 + [A] * 4:
        caches = [SimpleNamespace(layers=[SimpleNamespace(keys=keys)]) for keys in (x.to(device), x)]
        same(spread(x.to(A), caches[0]), whole(x, caches[1]))
        same(caches[0].layers[0].keys, caches[1].layers[0].keys)


def keeps_from_running_an_arguments_code():
    class Touchy:
        def __getattr__(self, name):
            asked.append(name)
            raise AttributeError(name)

    asked, touchy = [], Touchy()
    touchy.loop = [touchy] * 1000
    splits_well(_parent(lambda net, x: net.b(x, SimpleNamespace(inner=touchy)), lambda net, x, held: net.a(x)))
    split(_parent(lambda net, x, held: net.b(x), lambda net, x: x))(torch.ones(4, device=A), SimpleNamespace(x=touchy))
    assert not asked


def keeps_host_tensors_in_a_dataclass():
    def child(net, held):
        return net.a(held.x) * int(held.other.numpy()[0])

    splits_well(_parent(lambda net, x: net.b(State(x, torch.tensor([2]))), child))


def keeps_a_dataclass_with_state_for_several_devices():
    def body(net, x):
        state = State(x.to(A), x.to(B))
        return net.b(state) is state

    assert split(_parent(body, lambda net, state: state))(torch.ones(4))


def repairs_a_dataclass_around_state_for_several_devices_on_two():
    def body(net, x):
        layers = [x.to(A), x.to(B)]
        return net.b(State(x, layers), SimpleNamespace(layers=layers))

    def child(net, state, original):
        return state.x.device, state.other is original.layers

    assert split(_parent(body, child))(torch.ones(4, device=A)) == (B, True)


def keeps_a_returned_dataclass_the_callers_own():
    def body(net, x):
        state = State(x)
        return net.b(state) is state and net.b(state, 1)[0] is state

    assert split(_parent(body, lambda net, state, *more: (state, *more) if more else state))(torch.ones(4, device=A))


def repairs_identity_when_nothing_moves():
    def body(net, x):
        held = {"list": [x.to(B)], "empty": []}
        return net.b(held) is held

    assert split(_parent(body, lambda net, held: held))(torch.ones(4))


def keeps_skip_keys():
    def body(net, x):
        return net.b(x, cache=x, nested={"cache": x, "other": x})

    def child(net, x, cache, nested):
        return x.device, cache.device, nested["cache"].device, nested["other"].device

    assert split(_parent(body, child), skip_keys="cache")(torch.ones(4, device=A)) == (B, A, A, B)


def _doubled_in_place(net, x):
    hidden = net.a(x)
    net.b(hidden[1:])
    return hidden


def repairs_a_write_to_a_moved_tensor():
    whole = _parent(_doubled_in_place, lambda net, x: x.add_(net.a.bias).mul_(2))
    splits_well(whole)
    with torch.inference_mode():
        splits_well(whole, gradients=False)


def keeps_an_in_place_activation_at_the_cut():
    block = nn.Sequential(nn.ReLU(inplace=True), linear())
    splits_well(Net(lambda net, x: net.b(net.a(x)), a=linear(), b=block))


def repairs_writes_to_moved_containers():
    def child(net, held, state):
        held["skips"].append(net.a(held["skips"].pop()))
        del held["unused"]
        state.other = net.a(state.x)

    def body(net, x):
        held, state = {"skips": [x, net.a(x)], "unused": 1}, State(x)
        skips = held["skips"]
        net.b(held, state=state)
        assert held["skips"] is skips
        assert skips[0] is x
        assert state.x is x
        return skips[1] + state.other + len(held)

    splits_well(_parent(body, child))


def says_when_a_write_would_break_backward():
    block = nn.Sequential(nn.ReLU(inplace=True), linear())
    spread = split(Net(lambda net, x: net.b(net.a(x).tanh()), a=linear(), b=block))
    spread(torch.ones(4, device=A)).sum().backward()
    assert len(said) == 1
    assert spread.a.weight.grad is not None


def says_when_a_write_cannot_reach_the_input():
    spread = split(_parent(lambda net, x: net.b(x.expand(2, 4)), lambda net, x: x.add_(net.a.bias)))
    spread(torch.ones(4, device=A))
    assert len(said) == 1
    assert "Net.b got a copy" in said[0]
