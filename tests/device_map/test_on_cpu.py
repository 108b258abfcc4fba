"""What needs no second device, and so also runs on a torch too old for the virtual ones."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from accelerate import disk_offload, dispatch_model, hooks
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_accelerate

pytestmark = pytest.mark.xdist_group("on cpu")  # so that one worker imports the compiler


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

    def read_head(self, hidden):
        return F.linear(hidden, self.head.weight).sin()

    def forward(self, x, reentrant=None):
        hidden = self.body(x)
        return (
            self.read_head(hidden) if reentrant is None else checkpoint(self.read_head, hidden, use_reentrant=reentrant)
        )


@pytest.fixture
def models(tmp_path):
    safe_accelerate.install()
    torch.manual_seed(0)
    whole = TiedHead()
    return dispatch_model(copy.deepcopy(whole), {"body": "cpu", "head": "disk"}, offload_dir=str(tmp_path)), whole


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_weight_on_disk_is_read_forward_and_backward(models, reentrant):
    x = torch.randn(3, 4)
    outputs = [model(x, reentrant) for model in models]
    for output in outputs:
        output.sum().backward()
    assert torch.equal(*outputs)
    assert torch.equal(*(model.body.weight.grad for model in models))
    assert models[0].head.weight.is_meta


def test_later_loads_from_disk_match_the_first(tmp_path):
    whole, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4).double()
    device_map = {"0": "cpu", "1": "disk", "2": "disk"}
    spread = dispatch_model(copy.deepcopy(whole), device_map, offload_dir=str(tmp_path), offload_buffers=True).double()
    whole.double()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert torch.equal(spread(x), whole(x))
        assert all(weight.is_meta and weight.requires_grad for weight in spread[1:].parameters())


def test_calls_drop_no_references_to_none(models):
    """One of torch 2.7's private functions does, and Python 3.11 aborts when they run out."""
    x = torch.randn(3, 4)
    models[0](x)
    gc.collect()
    before = sys.getrefcount(None)
    for _ in range(300):
        models[0](x)
    assert sys.getrefcount(None) > before - 100


def test_a_copy_is_independent(models):
    spread, whole = models
    twin, x = copy.deepcopy(spread), torch.randn(3, 4)
    spread.body.weight.data.zero_()
    assert torch.equal(twin(x), whole(x))


def test_a_hooked_model_compiles():
    whole, x = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())), torch.randn(3, 4)
    spread = dispatch_model(copy.deepcopy(whole), {"0": "cpu", "1": "cpu"}, force_hooks=True)
    assert torch.equal(torch.compile(spread, backend="eager")(x), whole(x))


class Broken(nn.Module):
    """A graph break in a loop, which makes dynamo give up on the frame, and one outside it."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 4)

    def loop(self, x):
        for block in self.blocks:
            x = block(x) / 3
            torch._dynamo.graph_break()
        return x

    def forward(self, x):
        x = self.blocks[0](2 / self.norm(self.loop(x)))
        x += x.mT[0, 0, 0] ** 2
        return 1 - self.head(x)


def _graphs_and_output(whole, device_map, x, folder):
    from torch._dynamo.backends.common import aot_autograd

    def record(graph, _inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph.forward

    graphs = []
    torch.compiler.reset()
    spread = dispatch_model(copy.deepcopy(whole), device_map, offload_dir=str(folder), force_hooks=True)
    compiled = torch.compile(spread, backend=aot_autograd(fw_compiler=record))
    with torch.no_grad():
        outputs = [compiled(x) for _ in range(4)]
    return list(filter(None, graphs)), torch.stack(outputs)


upstream_compiles_offloading = pytest.mark.skipif(
    not hasattr(hooks, "_compiler_disable"), reason="this accelerate cannot compile an offloaded model"
)


@upstream_compiles_offloading
def test_an_offloaded_model_compiles_after_an_eager_call(tmp_path):
    """In a new process, since accelerate sets up each half of offloading on its first use."""
    script = """
import safe_accelerate, accelerate, torch
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.ones(4)
accelerate.dispatch_model(model.requires_grad_(False), {"0": "cpu", "1": "disk"}, offload_dir="weights")
print(torch.equal(model(x), torch.compile(model, backend="eager")(x)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == ["True"]


@pytest.mark.parametrize("head", ["cpu", pytest.param("disk", marks=upstream_compiles_offloading)])
def test_a_model_with_graph_breaks_compiles_to_upstreams_graphs(tmp_path, head):
    whole, x = Broken().eval(), torch.randn(2, 3, 4)
    device_map = {"blocks.0": "cpu", "blocks.1": "cpu", "norm": "cpu", "head": head}
    safe_accelerate.uninstall()
    try:
        expected_graphs, expected = _graphs_and_output(whole, device_map, x, tmp_path)
    finally:
        safe_accelerate.install()
    graphs, actual = _graphs_and_output(whole, device_map, x, tmp_path)
    assert len(graphs) > 1
    assert graphs == expected_graphs
    assert torch.equal(actual, expected)


class Looping(TiedHead):
    def forward(self, x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = F.linear(self.body(x), self.head.weight)
        return x


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch cannot run Python around a compiled frame")
def test_a_weight_on_disk_is_read_where_the_compiler_gives_up(tmp_path):
    whole, x = Looping(), torch.randn(3, 4)
    spread = dispatch_model(copy.deepcopy(whole), {"body": "cpu", "head": "disk"}, offload_dir=str(tmp_path))
    assert torch.equal(torch.compile(spread, backend="eager")(x), whole(x))


class Takes(nn.Linear):
    def forward(self, parts, options):
        options["count"] += 1
        return super().forward(parts[0][0])


class Gives(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), Takes(4, 4)

    def forward(self, x):
        parts = [(self.first(x), None), {1: [x]}, "text", 1.5]
        return self.second(parts, options={"count": 0, "sizes": (1, 2), "mask": None})


def test_nested_arguments_compile_in_one_graph(caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, x = Gives(), torch.randn(3, 4)
    outputs = []
    for switch in (safe_accelerate.uninstall, safe_accelerate.install):
        switch()
        torch.compiler.reset()
        spread = dispatch_model(copy.deepcopy(whole), {"first": "cpu", "second": "cpu"}, force_hooks=True)
        outputs.append(torch.compile(spread, backend="eager", fullgraph=True)(x))
    assert torch.equal(*outputs)
    assert ("Gives.second changes a list or dict" in caplog.text) == (torch.__version__ >= "2.8")


def test_a_block_compiles_whole_under_a_watched_parent(models):
    spread, whole = models
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    whole.body, spread.body, x = block, torch.compile(block, backend="aot_eager", fullgraph=True), torch.randn(3, 4)
    assert torch.equal(spread(x), whole(x))


def test_a_fused_layer_compiles_whole_under_another_mode():
    whole, x = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)).eval(), torch.randn(2, 3, 4)
    outputs = []
    for switch in (safe_accelerate.uninstall, safe_accelerate.install):
        switch()
        torch.compiler.reset()
        spread = dispatch_model(copy.deepcopy(whole), {"0": "cpu"}, force_hooks=True)
        with torch.no_grad(), torch.device("cpu"):
            outputs.append(torch.compile(spread, backend="eager", fullgraph=True)(x))
    assert torch.equal(*outputs)


def test_a_padded_encoder_returns_the_same_bits():
    """Its fused path zeroes the padding, and a torch function mode would turn that path off."""
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    whole, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    spread = dispatch_model(copy.deepcopy(whole), {"layers.0": "cpu", "layers.1": "cpu"}, force_hooks=True)
    with torch.no_grad():
        assert torch.equal(spread(x, src_key_padding_mask=padding), whole(x, src_key_padding_mask=padding))


def test_the_guards_are_on_and_load_no_model_library():
    script = """
import sys, safe_accelerate, accelerate, torch.utils.checkpoint
states = safe_accelerate.status()
print(states["device_map"], states["device_map.checkpoint"], states["device_map.script"])
print(*(name in sys.modules for name in ("transformers", "diffusers", "safe_accelerate.device_map.forward")))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["on", "on", "on", "False", "False", "False"]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("safe_accelerate")]


@pytest.mark.parametrize("change", ["none", "eval", "offload_buffers"])
def test_dropped_statistics_get_advice_that_works_with_no_gpu(tmp_path, monkeypatch, caplog, change):
    monkeypatch.chdir(tmp_path)
    safe_accelerate.install()
    whole, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).train(change != "eval"), torch.randn(8, 4)
    options = {"execution_device": torch.device("cpu"), "offload_buffers": change != "offload_buffers"}
    spread = disk_offload(copy.deepcopy(whole), "weights", **options)
    with torch.no_grad():
        spread(x), whole(x)
        assert torch.equal(spread.eval()(x), whole.eval()(x)) == (change != "none")
    said = warnings_in(caplog)
    assert len(said) == (change == "none")
    assert all("offload_buffers=False" in each and "eval()" in each and "device_map" not in each for each in said)


@pytest.mark.parametrize(("place", "trains"), [("disk", "model"), ("cpu", "model"), ("disk", "input"), ("disk", "0")])
def test_a_dropped_gradient_is_warned_of_only_if_an_optimizer_wants_it(tmp_path, monkeypatch, caplog, place, trains):
    gc.collect()  # Earlier tests' models have dropped gradients of the same shapes.
    monkeypatch.chdir(tmp_path)
    safe_accelerate.install()
    whole, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(8, 4, requires_grad=True)
    spread = dispatch_model(copy.deepcopy(whole), {"0": "cpu", "1": place}, offload_dir="weights")
    for model in (spread, whole):
        own = x.detach().clone().requires_grad_()
        optimizer = torch.optim.SGD({"model": model.parameters(), "0": model[0].parameters()}.get(trains, [own]), lr=1)
        model(own).sum().backward()
        optimizer.step()
    is_harmed = (place, trains) == ("disk", "model")
    assert torch.equal(spread(x), whole(x)) != is_harmed
    assert ["{'1': 'cpu'}" in each for each in warnings_in(caplog)] == [True] * is_harmed


@pytest.mark.parametrize("wants_the_input", [False, True])
def test_a_backward_pass_with_no_optimizer_is_warned_of_if_it_can_only_be_for_the_weights(
    tmp_path, monkeypatch, caplog, wants_the_input
):
    monkeypatch.chdir(tmp_path)
    safe_accelerate.install()
    whole = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    spread = dispatch_model(whole, {"0": "cpu", "1": "disk"}, offload_dir="weights")
    with torch.no_grad():
        bystanders = [whole[0].weight[:2]]
    with torch.inference_mode():
        bystanders.append(torch.ones(2, requires_grad=True))
    assert all(each.requires_grad for each in bystanders)
    spread(torch.randn(8, 4, requires_grad=wants_the_input)).sum().backward()
    assert spread[1].weight.grad is None and len(warnings_in(caplog)) == (not wants_the_input)
