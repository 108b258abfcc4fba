"""Tensors that would share memory on one device."""

import copy
import gc
import weakref
from types import SimpleNamespace

import torch
from torch import nn

from device_map.rig import FIRST, TWO, A, B, Net, agree, linear, offloaded, said, same, split, splits_well


def _parent(body, child):
    return Net(body, a=linear(), b=Net(child, a=linear(), relu=nn.ReLU(inplace=True)))


def _in_every_mode(body, child, **options):
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        whole = _parent(body, child)
        spread = split(whole, **options)
        with mode():
            agree(spread, whole, gradients=mode is torch.enable_grad)
    assert not [message for message in said if "got a copy" in message]


def _write_one_read_other(net, written, read):
    written.add_(net.a.bias[: written.shape[-1]])
    return read * 2


def repairs_arguments_that_view_the_same_memory():
    for views in (lambda x: (x[1:], x), lambda x: (x, x.T), lambda x: (x[:, :2], x[:, 1:]), lambda x: (x[0], x[:, 0])):

        def body(net, x, views=views):
            hidden = net.a(x)
            return net.b(*views(hidden)).square().sum().to(x.device) + hidden

        _in_every_mode(body, _write_one_read_other)


def repairs_writes_to_both_views_or_by_a_submodule():
    def child(net, left, right):
        left.add_(net.a.bias)
        right.mul_(2)
        return left + 1

    def body(net, x):
        hidden = net.a(x)
        return net.b(hidden[:2], hidden[1:]).sum(0).to(x.device) + hidden

    _in_every_mode(body, child)
    _in_every_mode(body, lambda net, left, right: net.relu(right) + left)


def repairs_a_view_that_was_not_moved():
    def body(net, x):
        hidden = net.a(x)
        return net.b(hidden, held=SimpleNamespace(rows=[hidden[1:]]))

    _in_every_mode(body, lambda net, x, held: _write_one_read_other(net, x, held.rows[0]))
    _in_every_mode(body, lambda net, x, held: _write_one_read_other(net, held.rows[0], x))


def repairs_a_write_to_a_returned_input():
    for returned in (lambda x: x, lambda x: x[1:], lambda x: x.view(-1)[2:7]):

        def body(net, x):
            hidden = net.a(x)
            net.b(hidden)["out"].mul_(3)
            return hidden * 2

        _in_every_mode(body, lambda net, x, returned=returned: {"out": returned(x)})


def repairs_a_write_to_an_input_that_was_returned():
    def body(net, x):
        hidden = net.a(x)
        columns = net.b(hidden[:, 1:])
        hidden += 1
        return columns * 2

    _in_every_mode(body, lambda net, x: x[1:])


def repairs_a_sibling_that_writes_to_either():
    for chosen in (0, 1):

        def body(net, x, chosen=chosen):
            both = (hidden := net.a(x)), net.b(hidden)
            net.c(both[chosen])
            return both[1 - chosen] * 2

        whole = Net(body, a=linear(), b=nn.Identity(), c=Net(lambda net, x: x.add_(net.a.bias).sum(), a=linear()))
        for mode in (torch.enable_grad, torch.inference_mode):
            spread = split(whole, {**TWO, "c": FIRST})
            with mode():
                agree(spread, whole, gradients=mode is torch.enable_grad)


def _keep_or_read(net, x, holder=None):
    holder = holder or net.a
    if x is None:
        return holder.kept[0] * 2
    holder.kept = [x[1:]]
    return net.a(x)


def _write_to_what_was_kept(net, x, holder=None):
    net.b(hidden := net.a(x), holder)
    hidden += 1
    return net.b(None, holder)


def repairs_a_write_to_an_input_that_was_kept():
    for body in (_write_to_what_was_kept, lambda net, x: _write_to_what_was_kept(net, x, SimpleNamespace())):
        for mode in (torch.no_grad, torch.inference_mode):
            whole = _parent(body, _keep_or_read)
            spread = split(whole)
            with mode():
                agree(spread, whole, gradients=False)
    assert not said


@torch.no_grad()
def repairs_a_write_to_an_input_kept_from_an_earlier_call():
    def body(net, x):
        if not hasattr(net, "total"):
            net.total = net.a(x)
            net.b(net.total)
        net.total += x
        return net.b(None)

    splits_well(_parent(body, _keep_or_read), gradients=False)


def keeps_a_kept_input_when_the_script_refills_its_buffer():
    def body(net, x, step):
        return net.b.a.kept[0] if step else net.b(x)

    for mode in (torch.no_grad, torch.inference_mode):
        spread = split(_parent(body, _keep_or_read))
        with mode():
            spread(buffer := torch.ones(3, 4, device=A), 0)
            buffer.zero_()
            same(spread(buffer, 1), torch.ones(2, 4))


def says_that_a_kept_input_is_left_to_autograd():
    split(_parent(_write_to_what_was_kept, _keep_or_read))(torch.ones(3, 4, device=A)).sum().backward()
    assert len(said) == 1
    assert "Net.b got a copy" in said[0]


def keeps_quiet_about_a_kept_input_that_is_never_read():
    def body(net, x):
        hidden = net.a(x)
        hidden += net.b(hidden).to(hidden.device)
        return hidden

    splits_well(_parent(body, lambda net, x: setattr(net, "last", x.detach()) or x * 2))


def keeps_a_write_to_an_input_that_only_autograd_holds():
    def body(net, x):
        hidden = net.a(x)
        hidden += net.b(hidden).to(hidden.device)
        return hidden

    spread = split(Net(body))
    for _ in range(3):
        spread(torch.ones(3, 4, device=A)).sum().backward()
    assert spread.b.weight.grad.any()


def repairs_an_input_that_the_model_returns():
    spread = split(_parent(lambda net, x: net.b(x), lambda net, x: (x, x[1:, 1])))
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        with mode():
            x = torch.zeros(3, 8, device=A)
            everything, column = spread(x[:, 2:6])
            column += 1
            x[0] = 2
        assert x.cpu()[:, 3].tolist() == everything.cpu()[:, 1].tolist() == [2, 1, 1]
        assert x.sum().item() == 18
    assert not said


def keeps_a_write_to_what_one_device_would_copy():
    for fresh in (lambda x: x.contiguous(), lambda x: x.reshape(-1), lambda x: x[1:].flatten()):

        def body(net, x):
            hidden = net.a(x)
            return net.b(hidden[:, :2]).add_(1).sum().to(x.device) + hidden

        _in_every_mode(body, lambda net, x, fresh=fresh: fresh(x).mul_(2))
        _in_every_mode(body, lambda net, x, fresh=fresh: fresh(x))


def repairs_a_write_to_a_tensor_that_is_given_twice():
    _in_every_mode(lambda net, x: net.b(hidden := net.a(x), hidden), _write_one_read_other)


def keeps_upstreams_bits_for_a_tensor_that_is_given_twice():
    """Attention takes another path if its arguments are one object."""

    def body(net, x):
        return net.b(hidden := net.a(x), hidden, hidden)[0].to(A) * hidden

    def bits(model):
        (output := model(x)).sum().backward()
        return output.tolist(), model.a.weight.grad.tolist()

    whole, x = Net(body, a=linear(), b=nn.MultiheadAttention(4, 2)), torch.randn(9, 4).to(A)
    by_hand = copy.deepcopy(whole).to(A)
    by_hand.b.to(B).register_forward_pre_hook(lambda _, args: tuple(each.to(B) for each in args))
    assert bits(split(whole)) == bits(by_hand)


def keeps_the_device_and_strides_of_views():
    def body(net, x):
        returned, strides = net.b(*x.chunk(2, dim=1))
        return returned.device, strides

    spread = split(_parent(body, lambda net, left, right: (left, right.stride())))
    assert {spread(torch.ones(3, 4, device=A)) for _ in range(4)} == {(B, (2, 1))}


def keeps_no_returned_input_alive():
    def body(net, x):
        original = weakref.ref((hidden := x + 1).untyped_storage())
        hidden = net.b(hidden)
        gc.collect()
        return original() is None

    assert split(_parent(body, lambda net, x: x))(torch.ones(4, device=A))


def keeps_no_deleted_models_weights_alive():
    spread, x = offloaded(Net(lambda net, x: net.b(setattr(net, "last", x) or x))), torch.ones(4)
    spread(x)
    stored = weakref.ref(spread.b._hf_hook.weights_map["weight"])
    del spread
    gc.collect()
    assert stored() is None


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def keeps_the_backward_of_a_returned_view():
    splits_well(_parent(lambda net, x: net.b(net.a(x)), lambda net, x: _Reversed.apply(x)))


def keeps_training_a_weight_that_the_model_returns():
    spread = split(Net(lambda net: net.b(net.a.bias), a=linear(), b=nn.Identity()))
    optimizer, start = torch.optim.SGD(spread.parameters(), 1), spread.a.bias.detach().cpu().clone()
    for _ in range(3):
        (returned := spread()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert returned.device == B
    same(spread.a.bias, start - 3)


def keeps_a_block_that_only_reads_its_views_unwatched():
    spread = split(_parent(lambda net, x: net.b(x, x[1:]), lambda net, *xs: torch.overrides.has_torch_function(xs)))
    assert not [spread(torch.ones(3, 4, device=A)) for _ in range(3)][-1]


def says_when_a_late_write_missed_another_view():
    def child(net, written, read):
        return _write_one_read_other(net, written, read) if switch else read * 2

    switch, whole = [], _parent(lambda net, x: net.b((hidden := net.a(x))[1:], hidden), child)
    spread = split(whole)
    agree(spread, whole, gradients=False)
    switch.append(True)
    spread(torch.ones(3, 4, device=A))
    assert len(said) == 1
    assert "Net.b got a copy" in said[0]
    agree(spread, whole)


def says_when_a_late_write_missed_a_cache():
    def child(net, x, cache):
        return _write_one_read_other(net, x, cache.rows[0]) if switch else x * 2

    switch, whole = [], _parent(lambda net, x: net.b(hidden := net.a(x), SimpleNamespace(rows=[hidden])), child)
    spread = split(whole)
    agree(spread, whole, gradients=False)
    switch.append(True)
    spread(torch.ones(3, 4, device=A))
    assert "Net.b got a copy" in said[-1]
    agree(spread, whole)


def says_when_the_script_wrote_to_a_returned_copy():
    spread, x = split(_parent(None, lambda net, x: x)), torch.ones(4, device=A)
    returned = spread.b(x).zero_()
    same(spread.b(x), torch.ones(4))
    assert returned.device == B
    assert len(said) == 1
    assert "Net.b got a copy" in said[0]
