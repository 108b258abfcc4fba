"""DDP's initial weights, sent over gloo."""

from pathlib import Path

import pytest
import torch

from safe_accelerate.transport import packing, weights

from .models import awkward, bits

# Adopting a group that already exists spares these jobs the probe.
START = f"""
sys.path.insert(0, {str(Path(__file__).parent)!r})
from models import awkward, bits
from fake_nccl import sizes_sent
from torch.nn.parallel import DistributedDataParallel as DDP
from safe_accelerate.transport import weights
safe_accelerate.configure(transport="native")
dist.init_process_group("nccl")
safe_accelerate.configure(transport="gloo-weights")
"""
SMALL = """
torch.manual_seed(rank)
model = DDP(torch.nn.Linear(64, 64)).module
torch.manual_seed(0)
assert bits(model) == bits(torch.nn.Linear(64, 64))
"""


def test_parcels_are_bounded_and_carry_every_bit():
    sender, receiver, buffer = awkward(0), awkward(1), torch.zeros(packing.PARCEL_BYTES, dtype=torch.uint8)
    both = (packing.parcels(model.state_dict().values()) for model in (sender, receiver))
    for sent, received in zip(*both, strict=True):
        assert sent.size == received.size <= packing.PARCEL_BYTES
        sent.pack(buffer)
        received.unpack(buffer)
    assert bits(receiver) == bits(awkward(0))


def test_tensors_that_are_more_than_their_bytes_are_left_to_ddp():
    subclass = torch.ones(2).as_subclass(type("Scaled", (torch.Tensor,), {}))
    assert not any(map(packing.is_plain, [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), subclass]))


def test_every_tensor_arrives_and_none_travels_on_the_link(run):
    source = """
model = awkward(rank)
model._ddp_params_and_buffers_to_ignore = ["of_int32"]
strides, state = model.transposed.stride(), torch.get_rng_state()
DDP(model)
assert bits(model) == bits(awkward(0)) | {"of_int32": bits(awkward(rank))["of_int32"]}
assert model.tied is model.weight and model.transposed.stride() == strides
assert sum(sizes_sent) < 4096 and torch.equal(state, torch.get_rng_state())

pair = dist.new_group([1, 2])
if rank:
    model = awkward(rank)
    DDP(model, process_group=pair, broadcast_buffers=False)
    assert bits(model)["weight"] == bits(awkward(1))["weight"] and sum(sizes_sent) < 4096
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


@pytest.mark.parametrize(
    "damage",
    [
        lambda words: words[77].bitwise_xor_(1),
        lambda words: words[-1].bitwise_xor_(1),
        lambda words: words.bitwise_xor_(-(2**63)),
        lambda words: words[::512].bitwise_xor_(-(2**63)),
        lambda words: words[len(words) // 2 :].zero_(),
        lambda words: words[:2].copy_(words[:2].flip(0)),
        lambda words: words[:2042].copy_(words[:2042].roll(1021)),
    ],
)
def test_the_checksum_sees_flipped_lost_and_misplaced_words(damage):
    words = torch.randint(2**62, (2**17,), generator=torch.Generator().manual_seed(0))
    before = packing.checksum_of(words.view(torch.uint8), 0)
    damage(words)
    assert packing.checksum_of(words.view(torch.uint8), 0) != before


def test_the_checksum_is_of_what_arrived():
    class Damaging:
        def __init__(self, position):
            self.position = position

        def rank(self):
            return 1

        def broadcast(self, tensors, options):
            tensors[0].fill_(1)[self.position] = 0
            return self

        def wait(self):
            pass

    tensors = [torch.empty(2**19), torch.empty(4, 4).t()]
    assert len({weights.broadcast(Damaging(position), 0, tensors) for position in (0, 1, -1)}) == 3


def test_ddp_sends_them_itself_if_gloo_fails(run):
    source = """
def fail(*arguments):
    raise RuntimeError("no route")
if rank:
    weights.broadcast = fail
"""
    outcome = run(START + source + SMALL + "assert sum(sizes_sent) > 4096")
    outcome.assert_finished()
    assert outcome.output.count("DDP sends them itself") == 1


def test_ddp_sends_them_itself_if_one_rank_did_not_ask(run):
    source = "if rank == 0: safe_accelerate.configure(transport='auto')"
    run(START + source + SMALL + "assert sum(sizes_sent) > 4096", TIMEOUT=6).assert_healthy()


def test_a_long_transfer_shows_its_progress(run):
    outcome = run(START + "weights._PROGRESS_SECONDS = 0" + SMALL)
    outcome.assert_finished()
    assert outcome.output.count("sending the initial weights over gloo") == 1 and "(100%)" in outcome.output
