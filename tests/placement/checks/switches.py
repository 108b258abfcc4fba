"""Turning the feature off, and running under torch.compile."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_accelerate
from placement.rig import (
    FIRST,
    GPU,
    SECOND,
    TWO,
    A,
    B,
    Net,
    agree,
    chain,
    linear,
    offloaded,
    residual,
    said,
    same,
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


def _compiled(model, **options):
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    return torch.compile(model, backend=record, **options), graphs


def keeps_compile_in_one_graph():
    whole = nn.Sequential(nn.Sequential(linear(), nn.Tanh()), Net(chain))
    for device_map, device in (({"0": "cpu", "1": "cpu"}, "cpu"), ({"": SECOND}, "cpu")):
        spread = split(whole, device_map, main_device="cpu", force_hooks=len(device_map) > 1).cpu()
        compiled, graphs = _compiled(spread, fullgraph=True)
        agree(compiled, whole, device, gradients=False)
        assert len(graphs) == 1


def keeps_compile_across_devices():
    whole = Net(chain)
    compiled, graphs = _compiled(split(whole))
    agree(compiled, whole)
    assert graphs


def keeps_a_compiled_block():
    whole = Net(chain, a=linear(), b=Net(residual))
    spread = split(whole)
    spread.b, graphs = _compiled(spread.b)
    agree(spread, whole)
    assert graphs


def repairs_compile_after_to():
    whole = Net(chain)
    agree(_compiled(split(whole).to(B))[0], whole, B)


def repairs_compile_after_one_eager_call():
    whole, x = Net(residual), torch.randn(3, 4)
    spread = split(whole)
    same(spread(x.to(A)), whole(x))
    agree(_compiled(spread)[0], whole)


def repairs_the_first_compiled_call_in_one_graph():
    whole = Net(residual)
    compiled, graphs = _compiled(split(whole), fullgraph=True)
    agree(compiled, whole)
    assert len(graphs) == 1
    assert len(said) == 1


def repairs_compiled_writes_weights_and_checkpoints():
    def body(net, x):
        near = net.a(x) + 1
        near += net.b(x)
        near[0] = net.b(x)[1]
        near[1:].add_(x[1:] @ net.b.weight.clone())
        mixed = torch.where((near > 0) & (net.b(x) > 0), near, net.b(x))
        return checkpoint(lambda hidden: torch.cat([hidden, net.b(x)]).sin(), mixed, use_reentrant=False)

    whole = Net(body)
    torch.compiler.reset()
    agree(torch.compile(split(whole), backend="aot_eager"), whole)


def repairs_compiled_writes_to_moved_inputs():
    def inner(net, x):
        x[1:].mul_(2)
        return net.a(x + 1)

    def body(net, x):
        near = net.a(x) + 1
        return net.b(near).to(near.device) * near

    whole = Net(body, a=linear(), b=nn.Sequential(nn.ReLU(inplace=True), linear()))
    nested = Net(body, a=linear(), b=Net(body, a=linear(), b=Net(inner, a=linear())))
    for model, device_map in ((whole, TWO), (nested, {"a": FIRST, "b.a": FIRST, "b.b": SECOND})):
        torch.compiler.reset()
        agree(torch.compile(split(model, device_map), backend="aot_eager", fullgraph=True), model)


def says_that_a_compiled_write_cannot_reach_a_saved_result():
    whole = Net(lambda net, x: net.b(net.a(x).sigmoid()), a=linear(), b=nn.Sequential(nn.ReLU(inplace=True), linear()))
    torch.compiler.reset()
    torch.compile(split(whole), backend="aot_eager")(torch.ones(3, 4, device=A)).sum().backward()
    assert "a write to one of the two missed the other" in "".join(said)


def repairs_compiled_code_after_a_graph_break():
    def body(net, x):
        far = net.b(x)
        torch._dynamo.graph_break()
        return far * net.a(x)

    whole = Net(chain, a=linear(), b=Net(body))
    agree(_compiled(split(whole, {"a": FIRST, "b.a": FIRST, "b.b": SECOND}))[0], whole)


def repairs_a_compiled_read_of_an_offloaded_weight():
    whole = Net(lambda net, x: net.a(x) @ net.b.weight.T)
    agree(_compiled(offloaded(whole))[0], whole, GPU, gradients=False)


def says_which_offloaded_weight_is_read_after_a_graph_break():
    def body(net, x):
        torch._dynamo.graph_break()
        return net.a(x) @ net.b.weight.T

    whole = Net(body)
    compiled, _ = _compiled(offloaded(whole))
    with pytest.raises(RuntimeError, match=r"reads the offloaded weight b\.weight"):
        compiled(torch.ones(3, 4, device=GPU))
    agree(compiled, whole, GPU, gradients=False)


def keeps_the_compilers_errors():
    split(Net(chain))
    by_hand = Net(lambda net, x: net.a(x) + net.b.weight[0])
    by_hand.a.to(A), by_hand.b.to(B)
    for model, words in ((by_hand, "device"), (split(Net(lambda net, x: net.b(x).view(5))), "shape")):
        with pytest.raises(RuntimeError, match=words) as caught:
            _compiled(model)[0](torch.ones(3, 4, device=A))
        assert type(caught.value).__module__.startswith("torch.")
