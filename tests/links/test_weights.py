"""The packing and the checksum of DDP's initial weights."""

import pytest
import torch
from harness.models import awkward, bits

from safe_accelerate.links import weights


def test_buckets_are_bounded_and_carry_every_bit():
    sender, receiver, buffer = awkward(0), awkward(1), torch.zeros(weights.BUCKET_BYTES, dtype=torch.uint8)
    both = (weights.cut_into_buckets(model.state_dict().values()) for model in (sender, receiver))
    for sent, received in zip(*both, strict=True):
        assert sent.size == received.size <= weights.BUCKET_BYTES
        sent.pack(buffer)
        received.unpack(buffer)
    assert bits(receiver) == bits(awkward(0))


def test_tensors_that_are_more_than_their_bytes_are_left_to_ddp():
    subclass = torch.ones(2).as_subclass(type("Scaled", (torch.Tensor,), {}))
    assert not any(map(weights.is_plain, [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), subclass]))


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
    before = weights.checksum_of(words.view(torch.uint8), 0)
    damage(words)
    assert weights.checksum_of(words.view(torch.uint8), 0) != before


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
