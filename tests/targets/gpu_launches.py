"""A job on a real GPU. Each line of input names one of COMMANDS."""

import hashlib
import json
import sys

import torch
import torch.distributed


def torch_work():
    left = torch.arange(256 * 256, device="cuda", dtype=torch.float32).reshape(256, 256) / 65536
    for _ in range(50):
        left = torch.tanh(left @ left.T / 256) + 0.5
    return left


def triton_work():
    values = torch.zeros(4096, device="cuda")
    for _ in range(200):
        add_one[(16,)](values, BLOCK=256)
    return values


if sys.argv[1] == "triton":
    import triton
    import triton.language as tl

    @triton.jit
    def add_one(values, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(values + offsets, tl.load(values + offsets) + 1)


def run():
    result = (triton_work if sys.argv[1] == "triton" else torch_work)()
    return hashlib.sha256(result.cpu().numpy().tobytes()).hexdigest()


def kernel_names():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
    on_device = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return [event.name for event in on_device if not event.name.startswith(("Memcpy", "Memset"))]


def grow():
    before = torch.cuda.memory_reserved()
    kept.append(torch.empty(256 << 20, dtype=torch.uint8, device="cuda"))
    return torch.cuda.memory_reserved() - before


def collectives():
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    values = torch.ones(1024, device="cuda")
    for _ in range(10):
        torch.distributed.all_reduce(values)
    return values.sum().item()


def graph():
    values, captured = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        values += 1
    for _ in range(5):
        captured.replay()
    assert values.sum().item() == 40


kept = []
COMMANDS = {"run": run, "grow": grow, "collectives": collectives, "graph": graph}
COMMANDS |= {"profile": lambda: len(kernel_names()), "names": lambda: json.dumps(kernel_names())}
run()
run()
print("ready", flush=True)
for line in sys.stdin:
    print("ok", COMMANDS[line.strip()](), flush=True)
