"""One rank of a DistributedDataParallel job on gloo, with DataLoader workers, whose faults can be switched on and off.

The argument is a folder. Its file `orders` is read at each step: {"fault", "rank", "size", "stop_at"}. A rank writes
its PID and step to `rank-N`, and at the end a digest of its weights to `weights-N`. No fault changes the weights.
"""

import ctypes
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(sys.argv[1])
DEVICE_SECONDS = float(os.environ.get("DEVICE_SECONDS", 0.03))
WIDTH = int(os.environ.get("WIDTH", 64))
RANK, kept = None, []


def orders():
    return json.loads((FOLDER / "orders").read_text())


def size_of(fault):
    given = orders()
    return given["size"] if given.get("fault") == fault and given["rank"] in (RANK, "all") else 0


def stuck(fault):
    if size_of(fault):
        tell("stuck", fault)
    return size_of(fault)


def tell(name, text):
    (FOLDER / f".{name}-{RANK}").write_text(text)
    (FOLDER / f".{name}-{RANK}").replace(FOLDER / f"{name}-{RANK}")


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**8

    def __getitem__(self, index):
        if delay := size_of("slow_data"):
            time.sleep(delay)  # planted: slow_data
        while stuck("stuck_loader"):
            time.sleep(0.2)  # planted: stuck_loader
        return torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(index * 64 + RANK))


def misbehave():
    if delay := size_of("straggler"):
        time.sleep(delay)  # planted: straggler
    if rounds := size_of("busy"):
        sum(range(rounds))  # planted: busy
    if count := size_of("leak"):
        kept.append(b"x" * count)  # planted: leak
    elif kept:
        kept.clear()
        ctypes.CDLL(None).malloc_trim(0)  # or the next leak would only refill this one's pages
    while stuck("hang"):
        time.sleep(0.2)  # planted: hang


def main(rank, size):
    global RANK
    RANK = rank
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", rank=rank, world_size=size)
    layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 8))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(
        torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context="fork"), 1
    ):
        optimizer.zero_grad()
        loss = (model(batch) - 1).square().mean()
        time.sleep(DEVICE_SECONDS)  # stands for a GPU's work
        misbehave()
        loss.backward()
        optimizer.step()
        tell("rank", f"{os.getpid()} {step}")
        if step == orders().get("stop_at"):
            break
    tell("weights", hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    if spawned := int(os.environ.get("SPAWN", 0)):
        torch.multiprocessing.spawn(main, (spawned,), spawned)
    else:
        names = ("RANK", "WORLD_SIZE") if "RANK" in os.environ else ("SLURM_PROCID", "SLURM_NTASKS")
        main(*(int(os.environ[name]) for name in names))
