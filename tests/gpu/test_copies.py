"""A split model on two GPUs between which copies are corrupt."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

JOB = """
import copy, simulator
from accelerate import dispatch_model
simulator.break_copies(*map(int, sys.argv[1:]))
whole, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.randn(3, 4)
split = dispatch_model(copy.deepcopy(whole), {"0": 0, "1": 1})
actual, expected = split(x.cuda()), whole(x)
actual.square().sum().backward()
expected.square().sum().backward()
for model in (split, whole):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # copies that the model does not make
torch.testing.assert_close(actual.cpu(), expected)
torch.testing.assert_close(*([each.grad.cpu() for each in model.parameters()] for model in (split, whole)))
"""


@pytest.mark.parametrize("link", [(0, 1), (1, 0)], ids=str)
def test_copies_go_through_the_host(run, link):
    assert "are not close" in run(JOB, ranks=1, args=link, upstream=True).output
    (outcome := run(JOB, ranks=1, args=link)).assert_finished()
    assert outcome.output.count("they now go through the host") == 1
