"""After a device-side assert no value arrives from the GPU, and only a CUDA call reports the error."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@pytest.mark.parametrize("ranks", [1, 2])
def test_strict_does_not_wait_for_a_gpu_whose_kernel_has_failed(run, ranks):
    outcome = run("""
        import simulator
        a = Accelerator()
        model, optimizer = a.prepare(it := torch.nn.Linear(2, 2), torch.optim.SGD(it.parameters()))
        batch = torch.ones(2, device=a.device)
        for step in range(1, 13):
            a.backward(model(batch).sum())
            if step == 9:
                print("FAULT NOW"), simulator.fail_a_kernel()
            optimizer.step()
        torch.cuda.synchronize()
    """, ranks=ranks, STRICT=1, TRANSPORT="native", after_fault=40)  # fmt: skip
    assert not outcome.hung and "CUDA error" in outcome.output, outcome.output


def test_the_simulator_raises_on_an_operator_that_it_lacks(run):
    outcome = run("torch.nn.Conv2d(4, 4, 3, groups=4).cuda()(torch.ones(1, 4, 8, 8, device='cuda'))", ranks=1)
    assert outcome.codes == [1] and "no CPU stand-in for the kernel" in outcome.output, outcome.output
