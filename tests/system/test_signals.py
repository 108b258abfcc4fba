"""The script's signal handlers run when they would without us, and their errors reach the script."""

import signal

import pytest

from safe_accelerate.patching.call import AppliedPatch, stand_in
from safe_accelerate.system import signals

pytestmark = pytest.mark.teardown
# Rank 1 is signalled while it waits, and rank 0 comes only after that.
SIGNALLED = """
a = start()
a.wait_for_everyone()
def handler(*_):
    print("handled after rank 0 came:", os.path.exists("came"))
    {reaction}
signal.signal(signal.SIGUSR1, handler)
def send():
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGUSR1)
    open("sent", "w").close()
if rank == 1:
    threading.Thread(target=send).start()
else:
    while not os.path.exists("sent"):
        time.sleep(0.02)
    time.sleep(0.5)
    open("came", "w").close()
try:
    {wait}
    if rank == 0 and "gather" in {reaction!r}:
        a.gather(torch.ones(3))
except BaseException as error:
    print("caught", repr(error))
a.wait_for_everyone()
a.end_training()
"""
BARRIER, GATHER = "a.wait_for_everyone()", "a.gather(torch.ones(2))"


@pytest.mark.parametrize(
    ("wait", "reaction"),
    [
        (BARRIER, "raise TimeoutError('out of time')"),
        (BARRIER, "raise RuntimeError('Socket Timeout')"),
        (BARRIER, "raise KeyboardInterrupt"),
        (BARRIER, "a.gather(torch.ones(3))"),
        (GATHER, "raise OSError('out of time')"),
        (GATHER, "a.gather(torch.ones(3))"),
        ("a.prepare(torch.nn.Linear(2, 2))", "pass"),
    ],
)
def test_a_handler_runs_once_the_peers_have_come(run, wait, reaction):
    source = SIGNALLED.format(wait=wait, reaction=reaction)
    (ours := run(source)).assert_healthy()
    assert "handled after rank 0 came: True" in ours.output
    # With some builds of torch each rank first says that it has connected, in any order.
    theirs = run(source, upstream=True)
    assert ours.output.partition("handled")[2] == theirs.output.partition("handled")[2]


def test_a_blocked_signal_stays_pending(run):
    run("""
        set_seed(0)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        assert signal.SIGTERM in signal.sigpending()
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_child_that_is_forked_during_our_wait_takes_its_signals(run):
    run("""
        import multiprocessing
        a = start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        def helper():
            time.sleep(0.5)
            (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))).start()
            time.sleep(1)
            child.terminate()
            child.join()
        (thread := threading.Thread(target=helper)).start()
        time.sleep(2 * rank)
        a.gather(torch.ones(1))
        thread.join()
        a.end_training()
    """).assert_healthy()


def test_a_store_that_has_gone_sends_no_sigpipe(run):
    run("""
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        a = start()
        a.wait_for_everyone()
        until = time.monotonic() + 3
        while rank == 1 and time.monotonic() < until:
            a.save({}, "predictions.pt")
        a.end_training()
    """, store="rank 0").assert_healthy()  # fmt: skip


class Preempter:
    def __call__(self, *_):
        raise ValueError("preempted")

    def method(self, number, frame):
        raise ValueError("preempted")


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("handler", [lambda *_: int("preempted"), Preempter(), Preempter().method])
def test_a_handlers_error_inside_a_guard_is_not_taken_for_our_bug(handle, handler):
    handle(handler)
    guarded = stand_in(AppliedPatch(lambda: None, lambda call: signal.raise_signal(signal.SIGUSR1) or call()))
    with pytest.raises(ValueError, match="preempted"):
        guarded()


def test_a_tracing_wrapper_that_holds_its_callers_frame_is_not_taken_for_a_handler(run):
    run("""
        a, listdir = start(), os.listdir
        def traced(*args):
            caller = sys._getframe(1)
            return listdir(*args)
        os.listdir = traced
        a.prepare(torch.nn.Linear(2, 2))
        a.save_state("out")
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_deferred_handler_runs_once_at_the_end_and_is_put_back(handle):
    order = []
    handle(handler := lambda *_: order.append("handler"))
    with signals.deferred():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        order.append("wait")
    assert order == ["wait", "handler"]
    assert signal.getsignal(signal.SIGUSR1) is handler
