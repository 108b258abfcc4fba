"""Models that change after dispatch."""

import copy
import gc
import io
import pickle
import weakref

import torch
from accelerate import Accelerator, dispatch_model, init_empty_weights, load_checkpoint_and_dispatch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn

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
    folder,
    linear,
    residual,
    said,
    same,
    split,
    splits_well,
)


def _changed(change, device=A):
    whole = Net(chain)
    spread = split(whole)
    agree(spread, whole, gradients=False)
    change(spread)
    agree(spread, whole, device)
    return spread


def keeps_a_plain_split():
    spread = _changed(lambda model: None)
    assert (spread.a.weight.device, spread.b.weight.device) == (A, B)
    assert spread.hf_device_map == TWO


def keeps_quiet_about_a_tied_module_that_is_never_called():
    whole = Net(chain, a=linear(), b=linear(), shared=linear())
    whole.b.weight, whole.b.bias = whole.shared.weight, whole.shared.bias
    splits_well(whole, {"a": FIRST, "b": SECOND, "shared": FIRST}, gradients=False)


def repairs_to():
    spread = _changed(lambda model: model.to(B))
    assert spread.hf_device_map == TWO
    assert spread._hf_hook.execution_device == B
    assert len(said) == 1


def repairs_cpu():
    _changed(lambda model: model.cpu(), "cpu")


def repairs_the_accelerators_own_method():
    _changed(lambda model: getattr(model, GPU.type)() if GPU.type == "cuda" else model.to(GPU))


def repairs_a_submodule_moved_there_and_back():
    def there_and_back(model):
        model.b.to(A)
        assert model.b(torch.ones(4, device=B)).device == A
        model.b.to(B)

    _changed(there_and_back)


def repairs_a_hooked_module_with_no_tensors():
    spread = split(Net(chain, a=linear(), b=linear(), c=nn.Tanh()), {**TWO, "c": SECOND}).to(A)
    assert spread.c(torch.ones(4, device=A)).device == A


def repairs_pickling():
    whole = Net(residual)
    agree(pickle.loads(pickle.dumps(split(whole).cpu())).to(B), whole)


def repairs_moved_data():
    _changed(lambda model: setattr(model.b.weight, "data", model.b.weight.data.to(A)))


def repairs_a_child_moved_in_mid_pass():
    def body(net, x):
        return net.b.to(net.a.weight.device)(net.a(x))

    splits_well(Net(body))


def keeps_a_change_of_dtype():
    whole, x = Net(chain), torch.randn(3, 4)
    same(split(whole).half()(x.half().to(A)).float(), whole(x), 1e-2)


def repairs_a_deep_copy():
    whole = Net(residual)
    original = split(whole)
    twin = copy.deepcopy(original)
    assert twin.to(A) is twin
    assert (original.b.weight.device, twin.b.weight.device) == (B, A)
    original.b.weight.data.zero_()
    agree(twin, whole)


def repairs_a_replaced_submodule():
    whole = Net(chain)
    spread = split(whole)
    agree(spread, whole, gradients=False)
    whole.a = Net(residual)
    spread.a = copy.deepcopy(whole.a).to(B)
    agree(spread, whole)


def repairs_a_layer_appended_to_a_block():
    whole = Net(chain, a=linear(), b=nn.Sequential(linear()))
    spread = split(whole)
    agree(spread, whole, gradients=False)
    whole.b.append(linear())
    spread.b.append(copy.deepcopy(whole.b[1]).to(A))
    agree(spread, whole)


def keeps_no_removed_submodule_alive():
    spread = split(Net(chain))
    spread(torch.ones(4, device=A))
    removed = weakref.ref(spread.b.weight)
    spread.b = linear()
    gc.collect()
    assert removed() is None


def repairs_tied_weights():
    whole = Net(chain)
    whole.b.weight = whole.a.weight
    spread = split(whole)
    agree(spread, whole)
    assert spread.a.weight is spread.b.weight


def repairs_load_checkpoint_and_dispatch():
    whole = Net(lambda net, x: net.a(x) * net.b(x))
    torch.save(whole.state_dict(), path := f"{folder()}/weights.pt")
    with init_empty_weights():
        empty = Net(whole.body)
    agree(load_checkpoint_and_dispatch(empty, path, device_map={"a": 0, "b": "cpu"}), whole, GPU, gradients=False)
    with init_empty_weights():
        empty = Net(lambda net, x: net.a(x) @ net.b.weight)
    whole.body = empty.body
    spread = load_checkpoint_and_dispatch(empty, path, device_map={"a": 0, "b": "disk"}, offload_folder=folder())
    agree(spread, whole, GPU, gradients=False)


def repairs_a_second_dispatch():
    whole = Net(residual)
    agree(dispatch_model(split(whole), {"a": SECOND, "b": FIRST}, main_device=FIRST).to(B), whole)


def keeps_nothing_of_ours_once_hooks_are_removed():
    whole = Net(chain, a=Net(chain), b=linear())
    spread = split(whole, {"a.a": FIRST, "a.b": SECOND, "b": SECOND})
    agree(spread, whole, gradients=False)
    remove_hook_from_module(spread, recurse=True)
    twin = pickle.dumps(spread.cpu())
    assert b"safe_accelerate" not in twin
    agree(pickle.loads(twin), whole, "cpu")


def repairs_a_module_with_an_appended_hook():
    class Double(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    whole = Net(residual)
    spread = split(whole)
    for model in (spread, whole):
        add_hook_to_module(model.b, Double(), append=True)
    agree(spread, whole)


def keeps_state_dict_and_prepare():
    whole = Net(chain)
    spread = split(whole)
    assert list(spread.state_dict()) == list(whole.state_dict())
    assert Accelerator(cpu=True).verify_device_map(spread)
    whole = Net(chain)
    spread.load_state_dict(whole.state_dict())
    agree(spread, whole)


def repairs_inputs_to_a_model_on_one_device():
    whole = Net(residual)
    spread = split(whole, {"": SECOND})
    agree(spread, whole)
    agree(copy.deepcopy(spread), whole, gradients=False)
    assert not hasattr(spread, "_hf_hook")


def keeps_host_inputs_to_a_model_on_one_device():
    spread = split(Net(lambda net, x, lengths: net.a(x)[: lengths.numpy()[0]]), {"": SECOND})
    for _ in range(3):
        assert len(spread(torch.ones(3, 4, device=B), torch.tensor([2]))) == 2


def keeps_a_model_on_one_device_picklable_and_scriptable():
    whole, x = nn.Sequential(linear(), nn.Tanh()), torch.randn(3, 4)
    spread = split(whole, {"": SECOND}).cpu()
    torch.save(spread, saved := io.BytesIO())
    assert b"safe_accelerate" not in saved.getvalue()
    same(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(x), whole(x))
    if hasattr(torch.jit, "script"):  # newer torch has dropped it
        same(torch.jit.script(spread)(x), whole(x))
