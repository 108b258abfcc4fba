"""Operations in a parent's forward whose operands lie on different devices."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from device_map.rig import FIRST, SECOND, TWO, A, B, Net, agree, chain, linear, residual, said, same, split, splits_well
from safe_accelerate import SafeAccelerateError


def repairs_a_residual_and_says_so_once():
    splits_well(Net(lambda net, x: x * residual(net, x)))
    assert len(said) == 1
    assert all(word in said[0] for word in ("add", "Net", str(A), str(B)))


def repairs_lists_keywords_and_indices():
    def body(net, x):
        near, far = net.a(x), net.b(x)
        stacked = torch.cat([near, far]).sum(0) + torch.stack(tensors=(far, near)).mean(0)
        picked = near[far.argmax(0)].sum(0) + torch.where(far > 0, near, other=far)
        return stacked + picked + torch.einsum("ij,ij->ij", near, far) + near * far.sum()

    splits_well(Net(body))


def repairs_attention():
    def body(net, x):
        return F.scaled_dot_product_attention(net.a(x)[None], net.b(x)[None], x[None])

    splits_well(Net(body))


def repairs_a_childs_weight():
    splits_well(Net(lambda net, x: F.linear(net.a(x), net.b.weight, net.b.bias)))


def repairs_writes_in_place():
    def body(net, x):
        near = net.a(x)
        view = near[:2]
        view += net.b(x)[:2]
        near[2] = net.b(x)[2]
        near[:, 0].add_(net.b(x)[:, 0])
        near.masked_fill_(net.b(x) > 0.5, 0)
        near[0, :1].addcmul_(net.b(x).sum(), net.b(x)[0, :1])
        near[net.b(x) > 1] = 1
        return near

    splits_well(Net(body))


def repairs_out():
    @torch.no_grad()
    def body(net, x):
        out = x.new_empty(0)
        assert torch.mul(net.b(x), net.b(x), out=out) is out
        return out

    splits_well(Net(body), gradients=False)


@torch.library.custom_op("placement_checks::add_into", mutates_args=["target"])
def _add_into(source: torch.Tensor, target: torch.Tensor) -> None:
    target.add_(source)


def repairs_a_custom_operator_that_writes():
    @torch.no_grad()
    def body(net, x):
        near = net.a(x)
        _add_into(net.b(x), near)
        torch.ops.placement_checks.add_into(net.b(x), target=near)
        return near

    splits_well(Net(body), gradients=False)


def _add_to_second(source, target):
    if torch.overrides.has_torch_function((source, target)):
        return torch.overrides.handle_torch_function(_add_to_second, (source, target), source, target)
    return target.add_(source.sum(0))


def repairs_a_write_that_nothing_declares():
    def body(net, x):
        small = net.a(x)[0]
        _add_to_second(net.b(x), small)
        return small

    splits_well(Net(body))
    with torch.inference_mode():
        splits_well(Net(body), gradients=False)


def repairs_running_statistics_and_runs_once():
    def body(net, x):
        net.calls += 1
        return F.batch_norm(net.b(x), net.mean, net.b.variance, training=True)

    whole = Net(body)
    whole.register_buffer("calls", torch.zeros(1))
    whole.register_buffer("mean", torch.zeros(4))
    whole.b.register_buffer("variance", torch.ones(4))
    splits_well(whole, {**TWO, "calls": FIRST, "mean": FIRST})


def repairs_a_stray_tensor_in_a_block():
    block = Net(lambda net, x: net.a(x) * net.scale + net.shifts[0], a=linear(), scale=torch.randn(4))
    block.shifts = [torch.randn(4)]
    splits_well(Net(chain, a=linear(), b=block))


def repairs_a_stray_tensor_that_only_new_arguments_reach():
    def scaled(net, x, scale=False):
        return net.a(x) * net.scale if scale else net.a(x)

    block = Net(scaled, a=linear(), scale=torch.randn(4))
    whole, x = Net(lambda net, x, **options: net.b(net.a(x), **options), a=linear(), b=block), torch.randn(3, 4)
    spread = split(whole)
    for options in [{}] * 4 + [{"scale": False}] * 4 + [{"scale": True}] * 4:
        same(spread(x.to(A), **options), whole(x, **options))


def keeps_blocks_unwatched_when_arguments_never_repeat():
    block = Net(lambda net, x: torch.overrides.has_torch_function((x,)), a=linear())
    spread = split(Net(lambda net, x, prompt: net.b(x), a=linear(), b=block))
    assert not any([spread(torch.ones(4, device=A), str(step)) for step in range(30)][20:])


def repairs_methods_other_than_forward():
    class Codec(Net):
        def embed(self, x):
            return self.a(x) + self.b(x)

    whole, x = Net(chain, a=Codec(chain), b=linear()), torch.randn(3, 4)
    spread = split(whole, {"a.a": FIRST, "a.b": SECOND, "b": SECOND})
    same(spread.a.embed(x.to(A)), whole.a.embed(x))


def _checkpointed(reentrant):
    def body(net, x):
        return checkpoint(lambda hidden: (hidden * net.b(hidden)).sin(), net.a(x), use_reentrant=reentrant)

    splits_well(Net(body))
    block = Net(lambda net, x: x * chain(net, x))
    outer = Net(lambda net, x: checkpoint(net.b, net.a(x), use_reentrant=reentrant), a=linear(), b=block)
    splits_well(outer, {"a": FIRST, "b.a": FIRST, "b.b": SECOND})


def repairs_checkpointing():
    _checkpointed(reentrant=False)


def repairs_reentrant_checkpointing():
    _checkpointed(reentrant=True)


def repairs_dropout_in_a_checkpoint_on_another_device():
    """The stand-in has one generator for all devices, so torch must be told not to save that one."""

    def body(net, x):
        options = {"use_reentrant": False, "preserve_rng_state": B.type == "cuda"}
        return checkpoint(lambda hidden: F.dropout(net.b(hidden).sum(0).expand(50, 4)), net.a(x), **options)

    spread = split(Net(body))
    output = spread(torch.ones(3, 4, device=A))
    output.sum().backward()
    same(spread.b.bias.grad, 3 * 2.0 * (output != 0).sum(0).cpu())


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, scale, right):
        ctx.save_for_backward(left, right)
        ctx.scale = scale
        return left * right * scale

    @staticmethod
    def backward(ctx, gradient):
        left, right = ctx.saved_tensors
        return gradient * right * ctx.scale, None, gradient * left * ctx.scale


def repairs_a_custom_autograd_function():
    splits_well(Net(lambda net, x: _Product.apply(net.a(x), 2.0, net.b(x))))


class _SetUpProduct(_Product):
    @staticmethod
    def forward(left, scale, right):
        return left * right * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        left, ctx.scale, right = inputs
        ctx.save_for_backward(left, right)


def repairs_an_autograd_function_with_setup_context():
    splits_well(Net(lambda net, x: _SetUpProduct.apply(net.a(x), 2.0, net.b(x))))


def repairs_calls_from_threads():
    whole = Net(residual)
    spread = split(whole)

    def call(device):
        x = torch.randn(3, 4)
        output = spread(x.to(device))
        assert output.device == device
        same(output, whole(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, [A, B] * 20))


def keeps_operations_that_may_mix_devices():
    def body(net, x):
        far = net.b(x)
        near = net.a(x).clone().copy_(far).view_as(far)
        return near + far[torch.tensor([2, 1, 0])].to(near) * torch.tensor(2.0)

    splits_well(Net(body))


def keeps_other_errors_and_interrupts():
    def interrupt(net, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        split(Net(interrupt))(torch.ones(4))
    with pytest.raises(RuntimeError, match="shape") as caught:
        split(Net(lambda net, x: net.b(x).view(5)))(torch.ones(4))
    assert type(caught.value) is RuntimeError


def keeps_fused_attention_available():
    class Probe(nn.MultiheadAttention):
        def forward(self, x):
            assert not torch.overrides.has_torch_function((x,))
            return x

    splits_well(Net(chain, a=linear(), b=Probe(4, 2)))


def keeps_a_default_device_context():
    def body(net, x):
        with torch.device(x.device):
            return chain(net, x + torch.ones(4))

    splits_well(Net(body))


def says_what_cannot_be_repaired():
    def body(net, x):
        first, second = net.a(x).detach(), net.a(x).detach()
        torch._foreach_add_([first, second], [x.to(first.device), net.b(x).detach()])

    spread = split(Net(chain, a=linear(), b=Net(body)), {"a": FIRST, "b.a": FIRST, "b.b": SECOND})
    for _ in range(2):
        with pytest.raises(SafeAccelerateError, match=r"_foreach_add_ in Net\.b") as caught:
            spread(torch.ones(3, 4))
    report = caught.value.report
    assert (report.kind, report["module"], report["devices"]) == ("placement_fault", "b", sorted([str(A), str(B)]))
    assert "{'b': 0}" in str(caught.value)
    assert len(said) == 1
    saved = json.loads(Path(said[0].rpartition("Full report: ")[2]).read_text())
    assert "_foreach_add_" in saved["ranks"][0]["source"]


def says_where_an_unwatched_block_failed_and_then_repairs_every_block():
    def block():
        return Net(lambda net, x: net.a(x) + (torch.ones(4) if switch else 0), a=linear())

    switch, whole = [], Net(lambda net, x: net.c(chain(net, x)), a=linear(), b=block(), c=block())
    spread = split(whole, {**TWO, "c": SECOND})
    agree(spread, whole, gradients=False)
    switch.append(True)
    with pytest.raises(SafeAccelerateError, match=r"Net\.b failed .* same device"):
        spread(torch.ones(3, 4, device=A))
    switch.clear()
    agree(spread, whole, gradients=False)
    switch.append(True)
    agree(spread, whole)
