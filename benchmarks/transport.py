"""The speed and memory of sending weights over gloo, between two ranks on this machine.

python benchmarks/transport.py [rounds]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

MODEL_BYTES = 500 * 10**6
WIDTHS = (768, 2048, 4096)


def memory_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def weights(rounds, width, transposed):
    """Times the one step of DDP's constructor that differs, from outside our patch, in alternating rounds."""
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import distributed

    import safe_accelerate

    class Constructor(distributed.DistributedDataParallel):
        def __init__(self, module):
            distributed._sync_module_states(module, dist.group.WORLD, 250 * 2**20, 0, set())

    dist.init_process_group("gloo")
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(round(MODEL_BYTES / 4 / width**2))))
    for layer in model if transposed else ():
        layer.weight.data = layer.weight.data.t()
    found = {"gloo-weights": [], "native": []}
    for _ in range(rounds):
        for transport, samples in found.items():
            safe_accelerate.configure(transport=transport)
            for parameter in model.parameters():
                parameter.data.fill_(1 + dist.get_rank())
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
            before = memory_mib("VmRSS")
            dist.barrier()
            began = time.perf_counter()
            Constructor(model)
            dist.barrier()
            samples.append((time.perf_counter() - began, memory_mib("VmHWM") - before))
            assert all(parameter.min() == parameter.max() == 1 for parameter in model.parameters())
    dist.destroy_process_group()
    return found


def on_two_ranks(arguments):
    """Each rank's answer. The store lives here, as it would in torchrun."""
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0", "PYTHONWARNINGS": "ignore"}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, "rank", *arguments]
    ranks = [subprocess.Popen(command, env=env | {"RANK": r, "LOCAL_RANK": r}, stdout=subprocess.PIPE) for r in "01"]
    try:
        return [json.loads(rank.communicate(timeout=600)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def compare_weights(rounds, width, transposed=False):
    """Our time as a share of DDP's, and our extra memory."""
    ranks = on_two_ranks(map(str, (rounds, width, int(transposed))))
    ours, ddps = (statistics.median(seconds for seconds, _ in ranks[0][way]) for way in ("gloo-weights", "native"))
    our_memory, ddps_memory = (max(mib for rank in ranks for _, mib in rank[way]) for way in ("gloo-weights", "native"))
    print(f"width {width}: {ours:.2f} s and {our_memory:.0f} MiB; DDP: {ddps:.2f} s and {ddps_memory:.0f} MiB")
    return ours / ddps, our_memory


def measure_weights(rounds):
    measures, memory = {}, []
    for width in WIDTHS:
        share, mib = compare_weights(rounds, width)
        measures[f"weights over gloo, layers of width {width}, time as a share of DDP's"] = share, "ratio", 0.5
        memory.append(mib)
    memory.append(compare_weights(1, max(WIDTHS), transposed=True)[1])  # all through the buffers, as from a GPU
    return measures | {"weights over gloo, extra memory": (max(memory), "MiB", 64)}


def main(arguments):
    if arguments[:1] == ["rank"]:
        print(json.dumps(weights(*map(int, arguments[1:]))))
        return
    rounds = int(arguments[0]) if arguments else 3
    measures = measure_weights(2 * rounds + 1)
    results = {name: {"value": round(v, 3), "unit": unit, "target": most} for name, (v, unit, most) in measures.items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
