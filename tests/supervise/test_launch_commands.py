"""Unedited scripts under `supervise`, with real launchers."""

import os
import signal
import sys

import pytest
from harness import launch
from harness.supervised import COMMAND, KILL, assert_as_if_uninterrupted, steps_taken, supervise, torchrun, unedited

pytestmark = pytest.mark.timeout(400)


def test_a_loop_on_two_nodes_is_restarted_after_a_kill_and_not_after_a_bug(tmp_path, two_hosts):
    prefixes, master, interface = two_hosts
    launcher = torchrun("--nnodes=2", "--nproc-per-node=1", f"--master-addr={master}")
    script = unedited("loop", {7: KILL, 13: "{}['label']"})
    # Each node has a folder of its own for reports, so the verdict can come only from its ranks.
    nodes = [
        [*prefix, "env", f"SAFE_ACCELERATE_REPORT_DIR=reports{node}", *COMMAND, "supervise", "--", *launcher]
        for node, prefix in enumerate(prefixes)
    ]
    (folder := tmp_path / "job").mkdir()
    commands = [[*each, f"--node-rank={node}", *script] for node, each in enumerate(nodes)]
    outcome = launch(commands, folder, {"GLOO_SOCKET_IFNAME": interface}).finish(380)
    assert outcome.codes == [70, 70] and steps_taken(folder) == list(range(1, 14)), outcome.output
    assert outcome.output.count("has not finished, after 2 attempts") == 2 and not outcome.leftovers
    assert outcome.output.count("attempt 2   steps 7 to 13") == outcome.output.count("lost 0 steps") == 2
    assert "failed at step 13, " in outcome.output


def test_a_preempted_loop_under_accelerate_launch_goes_on_with_the_same_command(forker, tmp_path):
    script = unedited("loop", dict.fromkeys([8, 12], "time.sleep(1)"))
    command = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", *script]
    began = 0
    for signalled_after in (8, 12):
        (job := supervise(tmp_path / "job", *command)).wait_for("FAULT NOW", seconds=120)
        os.kill(job.pids[0], signal.SIGTERM)
        stopped = job.finish()
        assert stopped.codes == [75], stopped.output
        assert {each["kind"] for each in stopped.reports} == {"preempted"}
        saved = max(each["rescue"]["step"] for each in stopped.reports)
        assert saved > signalled_after and f"steps {began} to {saved} " in stopped.output, stopped.output
        began = saved
    assert_as_if_uninterrupted(supervise(tmp_path / "job", *command).finish(190), forker, "loop", ranks=1)


def test_a_checkpoint_that_has_just_been_torn_is_waited_out(forker, tmp_path):
    (folder := tmp_path / "job").mkdir()
    script = unedited("loop")
    forker.start(script[0], folder, 1, args=script[1:], upstream=True).finish().assert_finished()
    os.truncate(folder / "out/checkpoint-20/optimizer.bin", 100)
    outcome = supervise(folder, sys.executable, *script).finish(300)
    assert outcome.codes == [0] and "waiting for 60 s" in outcome.output, outcome.output
    assert steps_taken(folder) == [*range(1, 21), *range(16, 21)]
