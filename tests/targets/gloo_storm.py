"""A gloo group of one, which reduces without a break."""

import os
import select
import sys

import torch
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("ready", flush=True)
while True:
    asked = select.select([sys.stdin], [], [], 0)[0]
    values = torch.arange(1000.0)
    dist.all_reduce(values)
    assert values.sum() == 499_500
    if asked:
        print("ok" if sys.stdin.readline() else sys.exit(), flush=True)
