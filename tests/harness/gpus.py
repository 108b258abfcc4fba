"""Jobs on real NCCL. Ranks share a GPU, where there are too few, by each posing as a host of its own."""

import sys

import torch

from .jobs import free_port, launch


def start_on_gpus(script, ranks, env=None, args=(), as_hosts=None):
    def place(rank):
        device = f"LOCAL_RANK={rank % torch.cuda.device_count()}"
        apart = torch.cuda.device_count() < ranks if as_hosts is None else as_hosts
        return [device, f"NCCL_HOSTID=host{rank}", "NCCL_IB_DISABLE=1"] if apart else [device]

    commands = [["env", f"RANK={rank}", *place(rank), sys.executable, script, *args] for rank in range(ranks)]
    meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return launch(commands, script.parent, meeting | {"NCCL_SOCKET_IFNAME": "lo"} | (env or {}))
