"""Scripts that end and leave something behind, and ranks that wait for forked workers, for the CPU and GPUs alike."""

TRAINED = """
import atexit, concurrent.futures, multiprocessing, queue, socket, socketserver
def train():
    a.backward(model(torch.ones(2, device=a.device)).sum())
    optimizer.step(), optimizer.zero_grad()
def block():
    queue.Queue().get()  # {mark}
def poll():
    while True: time.sleep(0.3)
handler = InitProcessGroupKwargs(backend=None, timeout=timedelta(seconds=int(os.environ.get("GROUP_TIMEOUT", 60))))
a = Accelerator(cpu="ON_GPU" not in os.environ, kwargs_handlers=[handler])
model = torch.nn.Linear(2, 2)
model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
train()
a.wait_for_everyone()
"""
STUCK, HEALTHY = TRAINED.format(mark="culprit"), TRAINED.format(mark="")
# Each rank leaves another kind of thing behind.
ONE_OF_EACH = """
atexit.register(print, "exit handler ran on", rank)
safe_accelerate.on_failure(lambda report: print("callback for", report.kind)) if "status" in dir(safe_accelerate) else 0
if rank == 0:
    threading.Thread(target=block).start()
if rank == 1:
    (executor := concurrent.futures.ThreadPoolExecutor(2)).submit(poll)
if rank == 2:
    multiprocessing.Process(target=block).start()
if rank == 3:
    atexit.register(block)
a.end_training()
print("FAULT NOW")
"""
# A thread holds a lock while the workers are forked, so they never get it.
HELD_LOCK = """
import concurrent.futures, multiprocessing
lock, is_held = threading.Lock(), threading.Event()
def tokenize(row):
    with lock:  # culprit
        return row
def warm_up():
    with lock:
        is_held.set(), time.sleep(1)
def start_a_thread():
    threading.Thread(target=warm_up).start(), is_held.wait()
generated = {}
exec("def map_rows(pool, function): return list(pool.map(function, range(4)))", generated)
def preprocess(make_pool):
    start_a_thread()
    print("FAULT NOW")
    generated["map_rows"](make_pool(2), tokenize)  # culprit
"""


def assert_one_of_each_is_named(outcome):
    outcome.assert_stopped("stuck_call", [0, 1, 2, 3])
    kinds = ["thread", "executor's task", "child process", "exit handler"]
    assert [row["state"] for row in outcome.report["ranks"]] == [f"exit waits for {kind}" for kind in kinds]
    assert [row["source"][:5] for row in outcome.report["ranks"]] == ["queue", "while", "multi", "queue"]
    assert outcome.codes == [70] * 4 and "daemon=True" in outcome.report["advice"]
    assert outcome.output.count("callback for stuck_call") == 4 and "exit handler ran on 0" in outcome.output
