"""One of two ranks that train a small model on gloo. Arguments: the rank, and a file for meeting the other."""

import hashlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
impatient = [dist.new_group() for _ in range(2)]


def train():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 8))
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.01), torch.Generator().manual_seed(rank)
    for _ in range(25):
        optimizer.zero_grad()
        model(torch.randn(16, 64, generator=data)).square().mean().backward()
        optimizer.step()
    return hashlib.sha256(model.module.weight.detach().numpy().tobytes()).hexdigest()


def send():
    return (dist.send if rank else dist.recv)(torch.ones(1234), 1 - rank)


def wait_in_vain():
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=3)
    try:
        impatient.pop().allreduce([torch.ones(4)], options).wait()
    except RuntimeError as error:
        return "timed out" if "Timed out" in str(error) else error
    return "returned"


print("ready", flush=True)
for line in sys.stdin:
    print("ok", globals()[line.strip()](), flush=True)
