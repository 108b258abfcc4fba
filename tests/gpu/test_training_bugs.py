"""The bugs that let a job run and learn nothing, on NCCL. The checks do not depend on its backend."""

import pytest
from checks.test_training_bugs_in_libraries import UNDER_TRAINER
from harness.gpus import SLEEPING
from harness.training_bugs import BUGS, HEALTHY, JOB, Bug, assert_named

pytestmark = pytest.mark.gpu
OPTIONS = {"env": SLEEPING | {"ON_GPU": 1}, "TRANSPORT": "native"}
FP16 = Bug(
    """
begin(mixed_precision="fp16")
model, optimizer = a.prepare(model, AdamW(model.parameters(), fused=True))
for _ in range(4):
    a.backward(loss())
    (a if MENDED else nn.utils).clip_grad_norm_(model.parameters(), 1.0)  # culprit
    optimizer.step(), optimizer.zero_grad()
""",
    "clipped while they carry the loss scale",
    2,
)
SHARDED = BUGS["zero_grad opens accumulate"]._replace(
    source=BUGS["zero_grad opens accumulate"].source.replace(
        "model, optimizer = a.prepare(model, SGD", "shard(); optimizer = a.prepare(SGD"
    )
)
ON_GPUS = {name: bug for name, bug in BUGS.items() if bug.ranks > 1} | {"fp16": FP16, "FSDP2": SHARDED}


@pytest.mark.parametrize("name", ON_GPUS)
def test_a_bug_is_named_once(run, name):
    assert_named(run(ON_GPUS[name].job(), **OPTIONS), ON_GPUS[name])


def test_accelerates_own_clipping_is_the_advice_under_fp16(run):
    assert "accelerator.clip_grad_norm_" in run(FP16.job(), ranks=1, **OPTIONS).report["advice"]
    run(FP16.job(is_mended=True), **OPTIONS).assert_healthy()


@pytest.mark.parametrize("name", ["master weights", "a GAN", "a limit that is scaled too"])
def test_a_look_alike_is_quiet(run, name):
    run(JOB.format(HEALTHY[name]), ranks=1, **OPTIONS).assert_healthy()


@pytest.mark.parametrize("says", UNDER_TRAINER)
def test_under_trainer(run, says):
    (outcome := run(UNDER_TRAINER[says], **OPTIONS)).assert_finished()
    assert outcome.report["kind"] == "training_bug" and says in outcome.report["summary"], outcome.output
