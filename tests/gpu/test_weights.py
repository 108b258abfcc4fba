"""DDP's initial weights, sent over gloo."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

# Adopting a group that already exists spares these jobs the probe.
START = """
from harness.models import awkward, bits
from simulator import counters
from torch.nn.parallel import DistributedDataParallel as DDP
from safe_accelerate.links import weights
safe_accelerate.configure(transport="native")
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
safe_accelerate.configure(transport="gloo-weights")
"""
SMALL = """
torch.manual_seed(rank)
model = DDP(torch.nn.Linear(64, 64).cuda()).module
torch.manual_seed(0)
assert bits(model) == bits(torch.nn.Linear(64, 64))
"""


def test_every_tensor_arrives_and_none_travels_on_the_link(run):
    source = """
model = awkward(rank, "cuda")
model._ddp_params_and_buffers_to_ignore = ["of_int32"]
strides, state = model.transposed.stride(), torch.get_rng_state()
DDP(model)
assert bits(model) == bits(awkward(0)) | {"of_int32": bits(awkward(rank))["of_int32"]}
assert model.tied is model.weight and model.transposed.stride() == strides
assert counters.collective_bytes < 4096 and torch.equal(state, torch.get_rng_state())

pair = dist.new_group([1, 2])
if rank:
    model = awkward(rank, "cuda")
    DDP(model, process_group=pair, broadcast_buffers=False)
    assert bits(model)["weight"] == bits(awkward(1))["weight"] and counters.collective_bytes < 4096
dist.barrier()
"""
    run(START + source, ranks=3).assert_healthy()


def test_weights_that_are_damaged_once_are_sent_again_and_twice_stop_the_job(run):
    source = """
send, mishaps = weights.broadcast, iter([True, False, True, True])
weights.broadcast = lambda *arguments: send(*arguments) ^ (next(mishaps) and rank == 1)
"""
    outcome = run(START + source + SMALL + "print('first model sent')\nDDP(model)  # culprit\n")
    outcome.assert_stopped("transport_fault", [1])
    assert outcome.output.count("first model sent") == 2


def test_ddp_sends_them_itself_if_gloo_fails(run):
    source = """
def fail(*arguments):
    raise RuntimeError("no route")
if rank:
    weights.broadcast = fail
"""
    outcome = run(START + source + SMALL + "assert counters.collective_bytes > 4096")
    outcome.assert_finished()
    assert outcome.output.count("DDP sends them itself") == 1


def test_ddp_sends_them_itself_if_one_rank_did_not_ask(run):
    source = "if rank == 0: safe_accelerate.configure(transport='auto')"
    run(START + source + SMALL + "assert counters.collective_bytes > 4096", TIMEOUT=6).assert_healthy()


def test_a_long_transfer_shows_its_progress(run):
    outcome = run(START + "weights._PROGRESS_SECONDS = 0" + SMALL)
    outcome.assert_finished()
    assert outcome.output.count("sending the initial weights over gloo") == 1 and "(100%)" in outcome.output
