"""Multiplies matrices in PyTorch, and compares each product bit for bit."""

import select
import sys

import torch

torch.manual_seed(0)
left, right = torch.randn(2, 384, 384)
expected = left @ right
print("ready", flush=True)
while True:
    asked = select.select([sys.stdin], [], [], 0)[0]
    for _ in range(5):
        if not torch.equal(left @ right, expected):
            sys.exit(print("FAILED a product is wrong", flush=True))
    if asked:
        print("ok" if sys.stdin.readline() else sys.exit(), flush=True)
