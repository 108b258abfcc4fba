"""With RESCUE on, a loop that registers no save is rescued in the way that its own saves show. Other signals too."""

import os
import signal
import time

import pytest
from harness.rescues import KILL, PREEMPT, step_in

LOOP = """
import json
from accelerate.utils import ProjectConfiguration
a = start(project_config=ProjectConfiguration("out", automatic_checkpoint_naming={automatic}))
model = torch.nn.Linear(4, 4)
loader = torch.utils.data.DataLoader(torch.randn(400, 4), batch_size=2, num_workers={workers})
model, optimizer, loader = a.prepare(model, torch.optim.AdamW(model.parameters()), loader)
done = 0
{first}
try:
    for batch in loader:
        if done == {at} and rank == {who}:
            print("FAULT NOW")
            {fault}
        a.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        done += 1
        if done % 3 == 0 and done < 7:
            {save}
        time.sleep(0.3 * (done >= {at}))
except KeyboardInterrupt:
    print("interrupted at", done)
    {after}
a.end_training()
"""
BY_STEP = 'a.save_state(f"out/step_{done:04}")'
ALERTS = {"ON_FAILURE": "cat >> alerts", "RESCUE": 1}


def loop(save=BY_STEP, fault=PREEMPT, **more):
    parts = {"automatic": False, "first": "", "who": 0, "at": 7, "workers": 0, "after": ""} | more
    return LOOP.format(save=save, fault=fault, **parts)


@pytest.mark.parametrize(
    ("parts", "path", "steps"),
    [
        ({}, "out/step_{:04}", (7, 8, 9)),
        ({"save": "a.save_state()", "automatic": True}, "out/checkpoints/checkpoint_2", (7, 8, 9)),
        ({"fault": "os.killpg(0, signal.SIGUSR1)", "workers": 1}, "out/step_{:04}", (7, 8, 9)),
        ({"save": f"rank or {BY_STEP}; a.save_state(f'out/epoch_{{done // 3}}')"}, "out/step_{:04}", (7, 8, 9)),
        ({"save": f"rank or {BY_STEP}", "fault": f"time.sleep(1); {KILL}"}, "out/step_{:04}", (7,)),
    ],
    ids=["by step", "automatic naming", "SIGUSR1", "two series", "the only rank that saves is killed"],
)
def test_the_rescue_follows_the_scripts_own_names(run, parts, path, steps):
    outcome = run(loop(**parts), RESCUE=1, store="torchrun")
    rescue = outcome.report["rescue"]
    assert rescue["saved"] and rescue["step"] in steps and "on_rescue" not in outcome.output, outcome.output
    assert rescue["paths"] == [str(outcome.folder / path.format(rescue["step"]))]
    assert step_in(rescue["paths"][0]) == rescue["step"]


@pytest.mark.parametrize(
    ("save", "words"),
    [
        ('a.save_state("out/latest")', "the name latest does not hold"),
        ('a.save_state(f"out/epoch_{done // 3}")', "the name epoch_1 does not hold"),
        (f"{BY_STEP}; open(f'out/step_{{done:04}}/progress.json', 'w').close()", "adds progress.json"),
        ("pass", None),
    ],
    ids=["one name", "by epoch", "a file of its own", "no save yet"],
)
def test_otherwise_it_is_said_once_and_the_preemption_is_still_reported(run, save, words):
    outcome = run(loop(save), RESCUE=1)
    outcome.assert_stopped("preempted")
    assert outcome.codes == [75, 75] and outcome.report["rescue"]["saved"] is False
    assert "on_rescue" in outcome.report["rescue"]["summary"] and len(list(outcome.folder.glob("out/*"))) <= 2
    assert outcome.output.count("RESCUE is on") == bool(words) and (words or "") in outcome.output


def test_a_script_that_saves_by_its_own_handler_keeps_it(run):
    first = "signal.signal(15, lambda *_: globals().update(told=True)); told = False"
    source = loop("pass", first=first).replace(
        "        done += 1\n", "        done += 1\n        if told: print('own save'); break\n"
    )
    (outcome := run(source, ranks=1, RESCUE=1)).assert_healthy()
    assert "own save" in outcome.output


def test_a_stack_dump_on_sigusr1_is_no_preemption(run):
    first, fault = "__import__('faulthandler').register(signal.SIGUSR1)", "os.kill(os.getpid(), signal.SIGUSR1); break"
    (outcome := run(first + loop(fault=fault), ranks=1, RESCUE=1)).assert_finished()
    assert "most recent call first" in outcome.output and not outcome.reports


def test_ctrl_c_is_raised_once_and_at_once_if_there_is_no_way_to_save(run):
    source = loop("pass", fault="os.kill(os.getpid(), 2); time.sleep(30)", who="rank", after="time.sleep(2)")
    (outcome := run(source, RESCUE=1, after_fault=9)).assert_healthy()
    assert outcome.output.count("interrupted at 7") == 2


def test_a_script_that_handles_sigusr1_keeps_it(run):
    first = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print('own handler')))"
    (
        outcome := run(loop(first=first, fault="os.kill(os.getpid(), signal.SIGUSR1)"), ranks=1, RESCUE=1)
    ).assert_healthy()
    assert "own handler" in outcome.output


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_first_ctrl_c_saves_and_alerts_nobody(run, ranks):
    outcome = run(loop(fault="os.killpg(0, signal.SIGINT)", workers=1), ranks=ranks, **ALERTS)
    outcome.assert_finished()
    step = step_in(max(outcome.folder.glob("out/step_*")))
    assert (
        step > 7 and outcome.output.count(f"interrupted at {step}") == ranks and outcome.output.count("Rescued:") == 1
    )
    assert not outcome.reports and not (outcome.folder / "alerts").exists()


# The watchdog is in a read of the store from during the save until the script has got its KeyboardInterrupt.
SLOW_STORE = """
from safe_accelerate.shutdown import failure
is_saving, is_reading, is_interrupted, read = threading.Event(), threading.Event(), threading.Event(), failure.shared
def slow_read(store):
    if is_saving.is_set() and sys._getframe(1).f_code.co_name == "on_tick":
        is_reading.set(), is_interrupted.wait(10)
    return read(store)
failure.shared = slow_read
a.register_save_state_pre_hook(lambda *_: done > 7 and (is_saving.set(), print("reading", is_reading.wait(10))))
"""


def test_a_ctrl_c_that_is_dealt_with_while_the_watchdog_reads_the_store_is_no_preemption(run):
    after = "is_interrupted.set(), time.sleep(2)"
    outcome = run(loop(first=SLOW_STORE, fault="os.kill(os.getpid(), signal.SIGINT)", after=after), RESCUE=1)
    outcome.assert_finished()
    assert outcome.output.count("reading True") == outcome.output.count("interrupted at") == 2, outcome.output
    assert not outcome.reports


def test_a_job_that_has_gone_on_after_ctrl_c_is_still_rescued(run):
    after = f"{PREEMPT}; [(a.backward(model(it).sum()), optimizer.step(), time.sleep(0.2)) for it in loader]"
    outcome = run(loop(fault="os.kill(os.getpid(), signal.SIGINT)", after=after), RESCUE=1)
    outcome.assert_stopped("preempted")
    assert outcome.report["rescue"]["saved"] and outcome.output.count("interrupted at") == 2


def test_a_second_ctrl_c_does_not_wait(start):
    job = start(loop(fault="time.sleep(60)", after="time.sleep(1)"), ranks=1, RESCUE=1)
    job.wait_for("FAULT NOW")
    while None in job.poll() and "interrupted at" not in job.output:
        os.kill(job.pids[0], signal.SIGINT)
        time.sleep(0.7)
    (outcome := job.finish(20)).assert_healthy()
    assert "interrupted at 7" in outcome.output
