"""A job on a real GPU. `run` does a fixed piece of work; `profile` does it under torch.profiler."""

import hashlib
import sys

import torch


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


def profile():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
    on_device = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(not event.name.startswith(("Memcpy", "Memset")) for event in on_device)


run()
run()
print("ready", flush=True)
for line in sys.stdin:
    print("ok", profile() if line.strip() == "profile" else run(), flush=True)
