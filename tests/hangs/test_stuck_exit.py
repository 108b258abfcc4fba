"""A process that outlives its script is stopped, unless something in the job still works or may be meant to wait."""

import pytest
from harness import exits
from harness.exits import HEALTHY, STUCK

pytestmark = pytest.mark.teardown
# Each of these goes on for longer than the timeout after the script's last line.
STILL_OF_USE = """
def upload_slowly():
    with socket.create_connection(listener.getsockname()) as connection:
        for _ in range(50):
            connection.send(bytes(2048)), time.sleep(0.1)
def serve():
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as server:
        (timer := threading.Timer(5, server.shutdown)).daemon = True
        timer.start(), server.serve_forever()
def wait_patiently():
    with safe_accelerate.patience("1m"):
        time.sleep(5)
def train_with_pauses():
    train(), time.sleep(5), train()
if sys.argv[1] == "upload_slowly":
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
    multiprocessing.Process(target=upload_slowly).start()
else:
    threading.Thread(target=globals()[sys.argv[1]]).start()
"""


@pytest.mark.parametrize("store", ["launcher", "rank 0"])
def test_each_kind_is_named_in_one_report(run, store):
    exits.assert_one_of_each_is_named(run(STUCK + exits.ONE_OF_EACH, ranks=4, store=store, TIMEOUT=4))


@pytest.mark.upstream
def test_upstream_never_ends(run):
    assert run(STUCK + exits.ONE_OF_EACH, ranks=4, after_fault=10, upstream=True).codes == [None] * 4


def test_the_advice_works(run):
    source = """
(thread := threading.Thread(target=block, daemon=True)).start()
multiprocessing.Process(target=block, daemon=True).start()
(child := multiprocessing.Process(target=block)).start(), child.terminate()
atexit.unregister(atexit.register(block))
a.end_training()
"""
    run(HEALTHY + source, TIMEOUT=2).assert_healthy()


def test_a_deadlock_is_stopped_at_the_groups_timeout_but_only_once_the_other_rank_is_done(run):
    source = """
if rank:
    threading.Thread(target=block).start()
else:
    a.end_training(), time.sleep(7), print("rank 0 is done")
"""
    outcome = run(STUCK + source, env={"GROUP_TIMEOUT": 4}, store="torchrun")
    outcome.assert_stopped("stuck_call", [1])
    assert outcome.codes == [0, 70] and "rank 0 is done" in outcome.output


def test_a_thread_that_sleeps_is_left_alone_unless_timeout_is_set(run):
    source = "threading.Thread(target=lambda: time.sleep(7)).start()\na.end_training()"
    run(HEALTHY + source, env={"GROUP_TIMEOUT": 4}).assert_healthy()


def test_a_failed_script_is_stopped_too_and_alerts_once(run):
    source = """
def task():
    has_begun.set(), block()
has_begun = multiprocessing.Event()
(executor := concurrent.futures.ProcessPoolExecutor(2)).submit(task), has_begun.wait()
raise ValueError("bad batch")
"""
    outcome = run(STUCK + source, ranks=1, TIMEOUT=3, ON_FAILURE="echo alerted")
    assert outcome.codes == [70] and not outcome.leftovers, outcome.output
    assert [report["kind"] for report in outcome.reports] == ["rank_exited", "stuck_call"]
    assert "ValueError: bad batch" in outcome.reports[1]["advice"] and outcome.output.count("alerted") == 1


@pytest.mark.parametrize("what", ["upload_slowly", "serve", "wait_patiently", "train_with_pauses"])
def test_what_is_still_of_use_is_left_alone(run, what):
    run(HEALTHY + STILL_OF_USE, ranks=1, args=[what], TIMEOUT=2).assert_healthy()


def test_observe_only_reports(run):
    outcome = run(HEALTHY + "threading.Thread(target=lambda: time.sleep(6)).start()", ranks=1, TIMEOUT=2, OBSERVE=1)
    outcome.assert_finished()
    assert outcome.report["kind"] == "stuck_call" and "left running" in outcome.report["summary"]
