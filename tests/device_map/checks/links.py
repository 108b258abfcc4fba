"""Copies between accelerators. A verdict lasts for the process, so each broken link has devices of its own."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from accelerate import dispatch_model
from standins import virtual_devices

from device_map.rig import A, B, Net, agree, chain, linear, residual, said, same_gradients, split


@contextlib.contextmanager
def _broken(source, target, damage):
    link = torch.device("vdev", source), torch.device("vdev", target)
    virtual_devices.broken_links[link] = damage
    try:
        yield link
    finally:
        del virtual_devices.broken_links[link]


def repairs_a_link_that_only_gradients_use_on_virtual():
    whole = Net(chain)
    with _broken(5, 4, torch.Tensor.zero_):
        agree(split(whole, {"a": 4, "b": 5}, main_device=4), whole, torch.device("vdev", 5))


def repairs_damage_that_the_probe_escapes_on_virtual():
    whole = Net(chain)
    with _broken(6, 7, lambda tensor: tensor.ndim == 2 and tensor[0].neg_()):
        agree(split(whole, {"a": 6, "b": 7}, main_device=6), whole, torch.device("vdev", 6))


def repairs_the_models_own_copies_on_virtual():
    def body(net, x):
        far = net.b.weight.new_empty(3, 4).copy_(net.a(x))
        return net.b(far + x.to(far.device))

    whole = Net(body)
    with _broken(2, 4, torch.Tensor.zero_):
        agree(split(whole, {"a": 2, "b": 4}, main_device=2), whole, torch.device("vdev", 2))


def repairs_weights_sent_over_a_broken_link_on_virtual():
    whole = Net(chain)
    with _broken(2, 5, torch.Tensor.zero_) as (source, _), _broken(2, 6, torch.Tensor.zero_) as (_, third):
        spread = dispatch_model(copy.deepcopy(whole).to(source), {"a": 2, "b": 5}, main_device=2)
        agree(spread.to(third), whole, third)


def repairs_copies_in_compiled_code_on_virtual():
    whole = Net(residual)
    torch.compiler.reset()
    with _broken(3, 5, torch.Tensor.zero_) as (source, _):
        agree(torch.compile(split(whole, {"a": 3, "b": 5}, main_device=3), backend="aot_eager"), whole, source)


def repairs_copies_made_outside_the_model_on_virtual():
    whole = Net(chain)
    with _broken(4, 6, torch.Tensor.zero_) as (source, target):
        agree(spread := split(whole, {"a": 4, "b": 6}, main_device=4), whole, source)
        for model in (spread, whole):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        same_gradients(spread, whole)
        ones = torch.ones(3, device=source)
        with ThreadPoolExecutor() as pool, torch.inference_mode():
            copies = [pool.submit(ones.to, target).result(), torch.empty(3, device=target).copy_(ones)]
        assert [each.cpu().tolist() for each in copies] == [[1, 1, 1]] * 2


def keeps_a_sound_link_direct_on_virtual():
    spread, x = split(Net(chain)), torch.full((3, 4), torch.nan, device=A)
    random_state = torch.get_rng_state()
    spread(x)
    before = virtual_devices.stats["transfers"]
    spread(x)
    assert virtual_devices.stats["transfers"] - before == 2
    assert torch.equal(random_state, torch.get_rng_state())


def keeps_to_empty_from_passing_for_damage_on_virtual():
    spread = split(Net(chain), {"a": 3, "b": 7}, main_device=3)
    spread.b.to_empty(device="vdev:3")
    assert spread.b.weight.device.index == 3


def repairs_by_moving_the_smaller_operand_on_virtual():
    whole = Net(lambda net, x: net.a(x) @ net.b.weight.T, a=linear(), b=torch.nn.Linear(4, 1000))
    spread, x = split(whole), torch.ones(1, 4, device=B)
    split(Net(residual))(x)
    before = virtual_devices.stats["bytes"]
    spread(x)
    assert virtual_devices.stats["bytes"] - before == 2 * x.nbytes


def says_once_that_copies_go_through_the_host_on_virtual():
    whole = Net(chain)
    with _broken(2, 3, torch.Tensor.zero_):
        agree(split(whole, {"a": 2, "b": 3}, main_device=2), whole, torch.device("vdev", 2))
    assert len(said) == 1
    assert "vdev:2 and vdev:3 corrupt data; they now go through the host" in said[0]
