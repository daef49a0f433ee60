"""`mem`: the job's mappings, including those that the C library makes for malloc and thread stacks."""

from attachd.probes.declare import Bytes, Hook, Int, Pointer, Probe, Word

ADDRESS, SIZE = Pointer("address"), Bytes("size")

PROBE = Probe(
    "mem",
    "the C library",
    lambda module: module.is_libc,
    "minus_one",
    (
        Hook("mmap", ADDRESS, SIZE, Int("prot"), Int("flags"), Int("fd"), Word("offset"), returns_pointer=True),
        Hook("munmap", ADDRESS, SIZE),
    ),
    internal_calls=True,
)
