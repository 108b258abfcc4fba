"""However the watchdog fails or blocks, the script's own timeout still ends a wait."""

import pytest
from harness import needs_recorder
from sweeps import injection

pytestmark = [needs_recorder, pytest.mark.teardown]  # Without a recorder, the backend keeps the script's timeout.

LOOK = "safe_accelerate.hangs.sampler:RankSampler.look"
# All that the watchdog uses outside the package, and the wait that each is tried in. injection.py tries the inside.
OUTSIDE = {
    "torch._C._distributed_c10d:_dump_fr_trace_json": "async",
    "sys:_current_frames": "barrier",
    "socket:socket.sendall": "gather",
    "glob:glob": "backward",
    "linecache:getline": "all_reduce",
    "logging:Logger.makeRecord": "all_reduce",
    "pathlib:Path.mkdir": "barrier",
    "psutil:Process.children": "all_reduce",
}


@pytest.mark.parametrize(
    ("target", "how"),
    [
        ("runtime.groups:Groups.users_default_timeout", "block"),
        ("hangs.work_meter:WorkMeter.sample", "error"),
        ("shutdown.sequence:Sequence.advance", "error"),
    ],
    ids=["it keeps its lock", "it cannot measure work", "it fails as a stop begins"],
)
def test_a_hang_ends_though_the_watchdog_fails_inside_the_package(forker, tmp_path, target, how):
    outcome = injection.run(forker, tmp_path, f"safe_accelerate.{target}", how)
    assert "injected" in outcome.output and outcome.codes[0], outcome.output


@pytest.mark.parametrize("how", injection.HOW)
@pytest.mark.parametrize(("target", "wait"), [*OUTSIDE.items(), (LOOK, "prepare")])
def test_a_hang_still_ends(forker, tmp_path, target, wait, how):
    outcome = injection.run(forker, tmp_path, target, how, wait=wait)
    assert "injected" in outcome.output and outcome.codes[0], outcome.output


@pytest.mark.parametrize("how", injection.HOW)
def test_a_healthy_job_still_finishes_and_status_says_what_is_off(forker, tmp_path, how):
    (outcome := injection.run(forker, tmp_path, LOOK, how, wait="healthy")).assert_finished()
    assert "off: the watchdog has failed or is blocked" in outcome.output


def test_with_no_free_descriptor(start):
    job = start("""
        import contextlib, resource
        a = start(timeout=5)
        a.wait_for_everyone()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        print("FAULT NOW")
        time.sleep(600) if rank else dist.all_reduce(torch.ones(1))
    """)
    assert job.finish(after_fault=injection.SECONDS, ignoring=[1], with_bugs=True).codes[0]
