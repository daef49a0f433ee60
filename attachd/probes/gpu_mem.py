"""`gpu_mem`: what the job allocates from the CUDA driver, and frees."""

from attachd.probes.declare import Bytes, Device, Hook, Int, Out, Pointer, Skip, Word, driver_probe

PROBE = driver_probe(
    "gpu_mem",
    Hook("cuMemAlloc_v2", Out("address"), Bytes("size")),
    Hook("cuMemAllocPitch_v2", Out("address"), Out("pitch", Bytes), Skip, Bytes("height"), Skip),
    Hook("cuMemAllocManaged", Out("address"), Bytes("size"), Int("flags")),
    Hook("cuMemAllocAsync", Out("address"), Bytes("size"), Pointer("stream")),
    Hook("cuMemAllocFromPoolAsync", Out("address"), Bytes("size"), Pointer("pool"), Pointer("stream")),
    Hook("cuMemAllocHost_v2", Out("address", Pointer), Bytes("size")),
    Hook("cuMemHostAlloc", Out("address", Pointer), Bytes("size"), Int("flags")),
    Hook("cuMemCreate", Out("handle", Word), Bytes("size"), Skip, Skip),
    Hook("cuMemFree_v2", Device("address")),
    Hook("cuMemFreeAsync", Device("address"), Pointer("stream")),
    Hook("cuMemFreeHost", Pointer("address")),
    Hook("cuMemRelease", Word("handle")),
)
