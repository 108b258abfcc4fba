"""Running under torch.compile."""

from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from device_map.rig import (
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
from safe_accelerate import SafeAccelerateError

Pair = namedtuple("Pair", "x other")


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


def _after_a_break(read):
    def body(net, x):
        early = net.b.weight.T
        torch._dynamo.graph_break()
        return read(net, net.a(x), early)

    return body


def _in_a_loop_with_a_break(step):
    def body(net, x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = step(net, x)
        return x

    return body


def _linear_of_b(net, x):
    return F.linear(net.a(x), net.b.weight)


def repairs_offloaded_reads_wherever_the_compiler_leaves_off():
    bodies = (
        _after_a_break(lambda net, x, early: x @ net.b.weight.T),
        _after_a_break(lambda net, x, early: F.linear(x, early)),
        _in_a_loop_with_a_break(_linear_of_b),
        _in_a_loop_with_a_break(lambda net, x: net.b(x.to(net.b.weight.device))),
        lambda net, x: torch.compiler.disable(_linear_of_b)(net, net.b(x)),
        lambda net, x: _linear_of_b(net, net.b(x)),
        lambda net, x: net.a(x.to(net.b.weight.device)),
    )
    for body in bodies:
        whole = Net(body)
        agree(_compiled(offloaded(whole))[0], whole, GPU, gradients=False)
        nested = Net(chain, a=linear(), b=whole)
        agree(_compiled(offloaded(nested, {"a": 0, "b.a": 0, "b.b": "cpu"}))[0], nested, GPU, gradients=False)


def repairs_an_offloaded_weight_as_an_argument_or_in_another_method():
    class Coder(Net):
        decode = _in_a_loop_with_a_break(_linear_of_b)

    child = Net(lambda net, x, weight: F.linear(net.a(x), weight), a=linear())
    whole, x = Net(lambda net, x: net.a(x, net.b.weight), a=child, b=linear()), torch.randn(3, 4)
    agree(_compiled(offloaded(whole))[0], whole, GPU, gradients=False)
    whole = Coder(chain)
    same(_compiled(offloaded(whole).decode)[0](x.to(GPU)), whole.decode(x))


def says_which_offloaded_weight_prevents_a_full_graph():
    compiled, _ = _compiled(offloaded(Net(_linear_of_b)), fullgraph=True)
    with pytest.raises(RuntimeError, match=r"reads the offloaded weight b\.weight.*without fullgraph"):
        compiled(torch.ones(3, 4, device=GPU))


def says_which_module_failed_between_graphs():
    whole = Net(chain, a=linear(), b=Net(torch.compiler.disable(residual)))
    compiled, _ = _compiled(split(whole, {"a": FIRST, "b.a": FIRST, "b.b": SECOND}))
    with pytest.raises(SafeAccelerateError, match=rf"Net\.b failed between compiled graphs .* {B}.*put {{'b': "):
        compiled(torch.ones(3, 4, device=A))
    agree(compiled, whole)


def _in_every_mode(body, child, device_map=TWO, **options):
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        whole = Net(body, a=linear(), b=Net(child, a=linear()))
        torch.compiler.reset()
        compiled = torch.compile(split(whole, device_map), backend="aot_eager", **options)
        with mode():
            agree(compiled, whole, gradients=mode is torch.enable_grad)
    assert not [message for message in said if "got a copy" in message]


def repairs_a_write_to_a_moved_input_after_a_break():
    def body(net, x):
        net.b(hidden := net.a(x))
        return hidden * 2

    _in_every_mode(body, _in_a_loop_with_a_break(lambda net, x: x.add_(net.a.bias)))
    _in_every_mode(body, lambda net, x: (torch._dynamo.graph_break(), x[1:].add_(net.a.bias).sum()))


def repairs_compiled_arguments_that_view_the_same_memory():
    def body(net, x):
        hidden = net.a(x) + 1
        return net.b(hidden[1:], hidden).to(x.device) * hidden

    _in_every_mode(body, lambda net, written, read: (written.add_(net.a.bias), read * 2)[1], fullgraph=True)


def repairs_compiled_writes_after_an_input_was_returned():
    for chosen in (0, 1):

        def body(net, x, chosen=chosen):
            both = (hidden := net.a(x) + 1), net.b(hidden)
            both[chosen].mul_(3)
            return both[1 - chosen] * 2

        _in_every_mode(body, lambda net, x: x[1:], fullgraph=True)


def repairs_changes_to_lists_and_dicts_after_a_break():
    def child(net, held):
        held["skips"].append(net.a(held["skips"].pop()))
        held["count"][0] += 1
        del held["unused"]

    def body(net, x):
        held = OrderedDict(skips=[x, net.a(x)], count=[0], unused=None)
        net.b(held=held)
        return held["skips"][0] * held["skips"][1].to(x.device) * held["count"][0] + len(held)

    _in_every_mode(body, lambda net, held: (torch._dynamo.graph_break(), child(net, held)))


def says_that_a_change_to_a_dict_stays_in_one_graph():
    def body(net, x):
        return checkpoint(net.b, net.a(x), {"scale": 2.0}, use_reentrant=False)

    whole = Net(body, a=linear(), b=Net(lambda net, x, options: net.a(x) * options.pop("scale", 2.0), a=linear()))
    compiled, graphs = _compiled(split(whole), fullgraph=True)
    agree(compiled, whole, gradients=False)
    assert len(graphs) == len(said) == 1
    assert "Net.b changes a list or dict" in said[0]


def says_that_a_list_given_twice_was_changed_twice():
    def child(net, one, other):
        torch._dynamo.graph_break()
        one.append(1), other.append(2)

    whole = Net(lambda net, log: net.b(log, log), a=linear(), b=Net(child, a=linear()))
    _compiled(split(whole))[0]([])
    assert "Net.b changes a list or dict" in said[0]


def keeps_compiling_what_only_looks_at_an_offloaded_weight():
    def body(net, x):
        return net.a(x).to(net.b.weight.data.dtype) + torch.zeros_like(net.b.bias, device=x.device)

    whole = Net(body)
    compiled, graphs = _compiled(offloaded(whole), fullgraph=True)
    agree(compiled, whole, GPU, gradients=False)
    assert len(graphs) == 1


def keeps_any_argument_in_one_graph():
    def body(net, x):
        odd = [None, 1.5, "text", 3, x.dtype, (x, [x]), {1: x}, net.body, Pair(x, 1)]
        return net.b(odd, note=[other, float("nan")], skipped=[x])

    other, child = SimpleNamespace(), Net(lambda net, odd, note, skipped: net.a(odd[-1].x), a=linear())
    whole = Net(body, a=nn.Identity(), b=child)
    compiled, graphs = _compiled(split(whole, skip_keys="skipped"), fullgraph=True)
    agree(compiled, whole)
    assert len(graphs) == 1


def keeps_the_callers_watch_out_of_a_compiled_block():
    def backend(graph, _inputs):
        return lambda *inputs: (modes.append(torch.overrides.has_torch_function(inputs)), graph(*inputs))[1]

    modes, whole = [], Net(chain, a=linear(), b=Net(residual))
    spread = split(whole)
    torch.compiler.reset()
    spread.b.compile(backend=backend, fullgraph=True)
    agree(spread, whole)
    assert modes == [False] * 4


def keeps_export():
    whole, x = Net(chain), torch.randn(3, 4)
    for strict in (False, True):
        spread = split(whole, {"a": "cpu", "b": "cpu"}, main_device="cpu", force_hooks=True)
        same(torch.export.export(spread, (x,), strict=strict).module()(x), whole(x))


def keeps_the_compilers_errors():
    split(Net(chain))
    by_hand = Net(lambda net, x: net.a(x) + net.b.weight[0])
    by_hand.a.to(A), by_hand.b.to(B)
    for model, words in ((by_hand, "device"), (split(Net(lambda net, x: net.b(x).view(5))), "shape")):
        with pytest.raises(RuntimeError, match=words) as caught:
            _compiled(model)[0](torch.ones(3, 4, device=A))
        assert type(caught.value).__module__.startswith("torch.")
