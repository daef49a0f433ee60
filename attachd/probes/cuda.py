"""`cuda`: launches, copies and synchronisation in the driver, which every CUDA library ends up calling."""

from attachd.probes.declare import At, Bytes, Device, Hook, Int, Kernel, Pointer, Skip, TotalBytes, Word, driver_probe

KERNEL, STREAM, SIZE = Kernel("kernel"), Pointer("stream"), Bytes("size")
TO_DEVICE, FROM_DEVICE = Device("destination"), Device("source")
TO_HOST, FROM_HOST = Pointer("destination"), Pointer("source")
TO_ARRAY, FROM_ARRAY = (TO_HOST, Skip), (FROM_HOST, Skip)  # a handle and an offset

# CUDA's limits keep all but grid_x within 16 bits.
SHAPE = (
    Int("grid_x"),
    *(Int(name, size=2) for name in ("grid_y", "grid_z", "block_x", "block_y", "block_z")),
    Int("shared_bytes"),
)
LAUNCH_CONFIG = sum((At(4 * index, member) for index, member in enumerate(SHAPE)), Skip) + At(32, STREAM)
COPY_2D = At(112, Bytes("width")) + At(120, Bytes("height"))
COPY_3D = At(176, Bytes("width")) + At(184, Bytes("height")) + At(192, Bytes("depth"))
BATCH = (Skip, Skip, TotalBytes("size", length_position=3), Word("copies"), Skip, Skip, Skip)

PROBE = driver_probe(
    "cuda",
    Hook("cuLaunchKernel", KERNEL, *SHAPE, STREAM, Skip, Skip),
    Hook("cuLaunchKernelEx", LAUNCH_CONFIG, KERNEL, Skip, Skip),
    Hook("cuLaunchCooperativeKernel", KERNEL, *SHAPE, STREAM, Skip),
    Hook("cuLaunchCooperativeKernelMultiDevice", Skip, Int("devices"), Int("flags")),
    Hook("cuLaunch", KERNEL),
    Hook("cuLaunchGrid", KERNEL, Int("grid_x"), Int("grid_y")),
    Hook("cuLaunchGridAsync", KERNEL, Int("grid_x"), Int("grid_y"), STREAM),
    Hook("cuGraphLaunch", Pointer("graph"), STREAM),
    Hook("cuMemcpy", TO_DEVICE, FROM_DEVICE, SIZE),
    Hook("cuMemcpyAsync", TO_DEVICE, FROM_DEVICE, SIZE, STREAM),
    Hook("cuMemcpyWithAttributesAsync", TO_DEVICE, FROM_DEVICE, SIZE, Skip, STREAM),
    Hook("cuMemcpyPeer", TO_DEVICE, Skip, FROM_DEVICE, Skip, SIZE),
    Hook("cuMemcpyPeerAsync", TO_DEVICE, Skip, FROM_DEVICE, Skip, SIZE, STREAM),
    Hook("cuMemcpyHtoD_v2", TO_DEVICE, FROM_HOST, SIZE),
    Hook("cuMemcpyDtoH_v2", TO_HOST, FROM_DEVICE, SIZE),
    Hook("cuMemcpyDtoD_v2", TO_DEVICE, FROM_DEVICE, SIZE),
    Hook("cuMemcpyHtoDAsync_v2", TO_DEVICE, FROM_HOST, SIZE, STREAM),
    Hook("cuMemcpyDtoHAsync_v2", TO_HOST, FROM_DEVICE, SIZE, STREAM),
    Hook("cuMemcpyDtoDAsync_v2", TO_DEVICE, FROM_DEVICE, SIZE, STREAM),
    Hook("cuMemcpyAtoA_v2", *TO_ARRAY, *FROM_ARRAY, SIZE),
    Hook("cuMemcpyAtoD_v2", TO_DEVICE, *FROM_ARRAY, SIZE),
    Hook("cuMemcpyAtoH_v2", TO_HOST, *FROM_ARRAY, SIZE),
    Hook("cuMemcpyDtoA_v2", *TO_ARRAY, FROM_DEVICE, SIZE),
    Hook("cuMemcpyHtoA_v2", *TO_ARRAY, FROM_HOST, SIZE),
    Hook("cuMemcpyAtoHAsync_v2", TO_HOST, *FROM_ARRAY, SIZE, STREAM),
    Hook("cuMemcpyHtoAAsync_v2", *TO_ARRAY, FROM_HOST, SIZE, STREAM),
    Hook("cuMemcpy2D_v2", COPY_2D),
    Hook("cuMemcpy2DUnaligned_v2", COPY_2D),
    Hook("cuMemcpy2DAsync_v2", COPY_2D, STREAM),
    Hook("cuMemcpy3D_v2", COPY_3D),
    Hook("cuMemcpy3DAsync_v2", COPY_3D, STREAM),
    Hook("cuMemcpy3DPeer", COPY_3D),
    Hook("cuMemcpy3DPeerAsync", COPY_3D, STREAM),
    Hook("cuMemcpy3DWithAttributesAsync", Skip, Word("flags"), STREAM),
    Hook("cuMemcpyBatchAsync", *BATCH, Skip, STREAM),
    Hook("cuMemcpyBatchAsync_v2", *BATCH, STREAM),
    Hook("cuMemcpy3DBatchAsync", Word("copies"), Skip, Skip, Word("flags"), STREAM),
    Hook("cuMemcpy3DBatchAsync_v2", Word("copies"), Skip, Word("flags"), STREAM),
    Hook("cuCtxSynchronize"),
    Hook("cuCtxSynchronize_v2", Pointer("context")),
    Hook("cuStreamSynchronize", STREAM),
    Hook("cuEventSynchronize", Pointer("event")),
)
