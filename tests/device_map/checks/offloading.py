"""Weights that are kept on the CPU or on disk."""

import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload, disk_offload, dispatch_model
from accelerate.hooks import attach_align_device_hook
from torch import nn

from device_map.rig import GPU, Net, agree, chain, folder, linear, offloaded, offloads_well, said, same
from safe_accelerate import SafeAccelerateError


def _reads_weight(net, x):
    return F.linear(net.a(x), net.b.weight, net.b.bias) @ net.b.weight.T


def keeps_weights_offloaded():
    whole = Net(chain)
    spread = offloaded(whole)
    agree(spread, whole, GPU, gradients=False)
    assert spread.b.weight.is_meta


def repairs_emptying_the_devices_cache_once_for_each_module():
    whole = Net(chain, a=linear(), b=nn.BatchNorm1d(4).eval())
    whole.b.running_mean.normal_()
    spread, x = offloaded(whole, offload_buffers=True), torch.randn(3, 4)
    spread(x.to(GPU))
    with mock.patch("accelerate.utils.modeling.clear_device_cache") as clear:
        same(spread(x.to(GPU)), whole(x))
    assert clear.call_count == 1
    assert all(tensor.is_meta for tensor in spread.b.state_dict().values())


def repairs_a_direct_read():
    whole = Net(_reads_weight)
    spread = offloaded(whole)
    agree(spread, whole, GPU, gradients=False)
    assert spread.b.weight.is_meta
    assert len(said) == 1
    assert "b.weight" in said[0]


def repairs_a_direct_read_from_disk():
    offloads_well(Net(_reads_weight), {"a": 0, "b": "disk"}, offload_dir=folder())


def repairs_cpu_offload_and_disk_offload():
    whole = Net(lambda net, x: _reads_weight(net, x) * net.scale)
    whole.scale = nn.Parameter(torch.randn(4))
    agree(cpu_offload(copy.deepcopy(whole), GPU), whole, GPU, gradients=False)
    agree(disk_offload(copy.deepcopy(whole), folder(), GPU), whole, GPU, gradients=False)


def repairs_offloading_by_hand():
    whole = Net(_reads_weight)
    attach_align_device_hook(spread := copy.deepcopy(whole), execution_device=GPU, offload=True)
    agree(spread, whole, GPU, gradients=False)


def repairs_a_read_after_a_deep_copy_and_a_change_of_dtype():
    whole, x = Net(_reads_weight), torch.randn(3, 4).double()
    same(copy.deepcopy(offloaded(whole)).double()(x.to(GPU)), whole.double()(x))


def repairs_a_weight_kept_across_its_modules_call():
    def body(net, x):
        weight = net.b.weight
        return net.b(x) @ weight

    offloads_well(Net(body))


def repairs_a_weight_passed_to_a_sibling():
    sibling = Net(lambda net, x, weight: net.a(x) @ weight, a=linear())
    offloads_well(Net(lambda net, x: net.a(x, net.b.weight), a=sibling, b=linear()))


def repairs_multihead_attention():
    whole = Net(lambda net, x: net.b(*[net.a(x)] * 3)[0], a=linear(), b=nn.MultiheadAttention(4, 2))
    offloads_well(whole)


def keeps_preloaded_modules():
    offloads_well(Net(chain, a=linear(), b=Net(_reads_weight)), preload_module_classes=["Net"])


def repairs_following_an_offloaded_weights_device():
    def body(net, x):
        device = net.b.weight.device
        return net.b(net.a(x).to(device) + torch.ones(4, device=device))

    offloads_well(Net(body))


def keeps_questions_about_an_offloaded_weight():
    def body(net, x):
        weight = net.b.weight
        assert (weight.device.type, weight.shape, weight.size(0), len(weight)) == ("meta", (4, 4), 4, 4)
        assert net.state_dict()["b.weight"].is_meta
        return net.b(x.to(weight.dtype))

    assert offloaded(Net(body))(torch.ones(4, device=GPU)).shape == (4,)


def keeps_hooks_called_by_hand():
    def body(net, x):
        hook = getattr(net.b, "_hf_hook", None)
        hook and hook.pre_forward(net.b)
        output = _reads_weight(net, x)
        hook and hook.post_forward(net.b, None)
        return output

    offloads_well(Net(body))


def repairs_threads_that_share_an_offloaded_module():
    inside, first_done = Barrier(2, timeout=20), Barrier(2, timeout=20)

    def child(net, x, slow):
        inside.wait()
        if slow:
            first_done.wait()
        return x @ net.weight

    whole = Net(lambda net, x, slow: net.b(x, slow), a=linear(), b=Net(child, weight=nn.Parameter(torch.randn(4, 4))))
    spread, x = offloaded(whole), torch.randn(3, 4)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(spread, x.to(GPU), True)
        spread(x.to(GPU), False)
        first_done.wait()
    same(slow.result(), x @ whole.b.weight)
    assert spread.b.weight.is_meta


def repairs_a_weight_read_into_the_old_address_of_a_tied_one():
    whole = Net(lambda net, x: net.c(chain(net, x)), a=linear(), b=linear(), c=linear())
    whole.b.weight = whole.a.weight
    spread = copy.deepcopy(whole)
    freed = spread.a.weight.data
    dispatch_model(spread, {"a": 0, "b": 0, "c": "disk"}, offload_dir=folder())
    # What the allocator does by chance on a later read from disk.
    stored = spread.c._hf_hook.weights_map
    spread.c._hf_hook.weights_map = {"weight": freed.copy_(stored["weight"]), "bias": stored["bias"]}
    agree(spread, whole, GPU, gradients=False)


def keeps_one_copy_of_a_tied_offloaded_weight():
    inner = Net(lambda net, x, outer: net.weight is outer, weight=nn.Parameter(torch.ones(4)))
    outer = Net(lambda net, x: net.inner(x, net.weight), inner=inner, weight=inner.weight)
    spread = offloaded(Net(lambda net, x: net.b(x), a=linear(), b=outer))
    assert all(spread(torch.ones(4)) for _ in range(3))


def repairs_weights_left_loaded_by_an_error():
    spread = offloaded(Net(lambda net, x: net.b(x)))
    with pytest.raises(RuntimeError):
        spread(torch.ones(5, device=GPU))
    assert spread.b.weight.is_meta


def keeps_the_refusal_to_move():
    spread = offloaded(Net(chain))
    with pytest.raises(RuntimeError, match="offloaded"):
        spread.to(GPU)


def says_a_copy_cannot_move_either():
    with pytest.raises(SafeAccelerateError, match=r"b\.weight is offloaded"):
        copy.deepcopy(offloaded(Net(chain))).to(GPU)


def keeps_an_earlier_runs_weights_out_of_a_model_that_lacks_them():
    offloaded(Net(chain), {"a": "disk", "b": 0}, offload_dir=(path := folder()))
    lacking = Net(chain, a=linear().to("meta"), b=linear())
    with pytest.raises(ValueError, match="meta device"):
        offloaded(lacking, {"a": 0, "b": "disk"}, offload_dir=path)


def keeps_quiet_about_a_look_at_a_weight():
    def body(net, x):
        weight = net.b.weight
        return net.a(x).to(weight.data.dtype) + weight.new_zeros(len(weight.detach()), device=x.device)

    offloads_well(Net(body))


def repairs_a_read_through_data_or_detach():
    offloads_well(Net(lambda net, x: F.linear(net.a(x), net.b.weight.data, net.b.bias.detach())))


def says_that_a_view_made_outside_the_call_has_no_values():
    spread = offloaded(Net(lambda net, x: F.linear(net.a(x), net.views[0])))
    spread.views = [spread.b.weight.T]
    with pytest.raises(SafeAccelerateError, match="linear in Net reads a tensor on the meta device"):
        spread(torch.ones(3, 4, device=GPU))


def keeps_a_write_that_changes_nothing():
    def body(net, x):
        with torch.no_grad():
            assert net.b.weight.div_(1) is net.b.weight
        return chain(net, x)

    offloads_well(Net(body))


def says_a_write_would_be_lost():
    for write in (lambda weight: weight.mul_(2), lambda weight: weight.data[0].zero_()):
        spread = offloaded(Net(lambda net, x, write=write: write(net.b.weight)))
        with torch.no_grad(), pytest.raises(SafeAccelerateError, match=r"writes to the offloaded weight b\.weight"):
            spread(torch.ones(4))


def says_offloaded_statistics_are_lost():
    offloaded(Net(chain, a=linear(), b=nn.BatchNorm1d(4)), offload_buffers=True)(torch.randn(3, 4))
    assert len(said) == 1
    assert "changed the offloaded tensor b." in said[0]


def says_a_gradient_is_lost():
    spread = offloaded(Net(chain))
    optimizer = torch.optim.SGD(spread.parameters(), lr=0.1)
    for _ in range(2):
        spread(torch.ones(4)).sum().backward()
        optimizer.step()
    assert len(said) == 1
    assert "cannot train" in said[0] and "{'b': 0}" in said[0]


def keeps_training_around_frozen_offloaded_weights():
    whole = Net(chain)
    whole.b.requires_grad_(False)
    agree(offloaded(whole), whole, GPU)


def says_a_weight_was_never_loaded():
    spread = offloaded(Net(chain))
    spread.a = nn.Linear(4, 4, device="meta")
    with pytest.raises(SafeAccelerateError, match=r"a\.weight, which is on the meta device"):
        spread(torch.ones(4))
