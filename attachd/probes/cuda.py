"""`cuda`: launches, copies, synchronisation and module loads in the driver, which every CUDA library calls."""

from attachd.interposer.layout import CaptureOp, HookFlag
from attachd.probes.declare import (
    At,
    Bytes,
    Device,
    Hook,
    Int,
    Out,
    Pointer,
    Skip,
    Times,
    TotalBytes,
    Value,
    Word,
    driver_probe,
)

KERNEL = (Value("kernel", "kernel", op=CaptureOp.KERNEL_NAME, helpers=("cuFuncGetName", "cuKernelGetName")),)
STREAM, SIZE = Pointer("stream"), Bytes("size")
TO_DEVICE, FROM_DEVICE = Device("destination"), Device("source")
TO_HOST, FROM_HOST = Pointer("destination"), Pointer("source")
TO_ARRAY, FROM_ARRAY = (TO_HOST, Skip), (FROM_HOST, Skip)  # a handle and an offset
MODULE, LIBRARY = Out("module", Pointer), Out("library", Pointer)
UNLOADS = HookFlag.RESULT_IS_INT | HookFlag.FORGETS_NAMES

# CUDA's limits keep all but grid_x within 16 bits.
SHAPE = (
    Int("grid_x"),
    *(Int(name, size=2) for name in ("grid_y", "grid_z", "block_x", "block_y", "block_z")),
    Int("shared_bytes"),
)
LAUNCH_CONFIG = sum((At(4 * index, member) for index, member in enumerate(SHAPE)), Skip) + At(32, STREAM)
SOURCE_TYPE, DESTINATION_TYPE = Int("source_type", size=1), Int("destination_type", size=1)
COPY_2D = At(16, SOURCE_TYPE) + At(72, DESTINATION_TYPE) + At(112, Bytes("width")) + At(120, Bytes("height"))
COPY_3D = At(32, SOURCE_TYPE) + At(120, DESTINATION_TYPE)
COPY_3D += At(176, Bytes("width")) + At(184, Bytes("height")) + At(192, Bytes("depth"))
BATCH = (Skip, Skip, TotalBytes("size", length_position=3), Word("copies"), Skip, Skip, Skip)


def memsets(bits: int) -> list[Hook]:
    row = (TO_DEVICE, Skip, Bytes("elements") + Times(bits // 8))
    rows = (TO_DEVICE, Skip, Skip, Bytes("width") + Times(bits // 8), Bytes("height"))
    return [
        Hook(f"cuMemsetD{bits}_v2", *row, direction="set"),
        Hook(f"cuMemsetD{bits}Async", *row, STREAM, direction="set"),
        Hook(f"cuMemsetD2D{bits}_v2", *rows, direction="set"),
        Hook(f"cuMemsetD2D{bits}Async", *rows, STREAM, direction="set"),
    ]


PROBE = driver_probe(
    "cuda",
    Hook("cuLaunchKernel", KERNEL, *SHAPE, STREAM, Skip, Skip),
    Hook("cuLaunchKernelEx", LAUNCH_CONFIG, KERNEL, Skip, Skip),
    Hook("cuLaunchCooperativeKernel", KERNEL, *SHAPE, STREAM, Skip),
    Hook("cuLaunchCooperativeKernelMultiDevice", Skip, Int("devices"), Int("flags")),
    Hook("cuLaunch", KERNEL),
    Hook("cuLaunchGrid", KERNEL, Int("grid_x"), Int("grid_y")),
    Hook("cuLaunchGridAsync", KERNEL, Int("grid_x"), Int("grid_y"), STREAM),
    Hook("cuLaunchHostFunc", STREAM, Pointer("function"), Skip),
    Hook("cuLaunchHostFunc_v2", STREAM, Pointer("function"), Skip, Skip),
    Hook("cuGraphLaunch", Pointer("graph"), STREAM),
    Hook("cuMemcpy", TO_DEVICE, FROM_DEVICE, SIZE, direction="unified"),
    Hook("cuMemcpyAsync", TO_DEVICE, FROM_DEVICE, SIZE, STREAM, direction="unified"),
    Hook("cuMemcpyWithAttributesAsync", TO_DEVICE, FROM_DEVICE, SIZE, Skip, STREAM, direction="unified"),
    Hook("cuMemcpyPeer", TO_DEVICE, Skip, FROM_DEVICE, Skip, SIZE, direction="DtoD"),
    Hook("cuMemcpyPeerAsync", TO_DEVICE, Skip, FROM_DEVICE, Skip, SIZE, STREAM, direction="DtoD"),
    Hook("cuMemcpyHtoD_v2", TO_DEVICE, FROM_HOST, SIZE, direction="HtoD"),
    Hook("cuMemcpyDtoH_v2", TO_HOST, FROM_DEVICE, SIZE, direction="DtoH"),
    Hook("cuMemcpyDtoD_v2", TO_DEVICE, FROM_DEVICE, SIZE, direction="DtoD"),
    Hook("cuMemcpyHtoDAsync_v2", TO_DEVICE, FROM_HOST, SIZE, STREAM, direction="HtoD"),
    Hook("cuMemcpyDtoHAsync_v2", TO_HOST, FROM_DEVICE, SIZE, STREAM, direction="DtoH"),
    Hook("cuMemcpyDtoDAsync_v2", TO_DEVICE, FROM_DEVICE, SIZE, STREAM, direction="DtoD"),
    Hook("cuMemcpyAtoA_v2", *TO_ARRAY, *FROM_ARRAY, SIZE, direction="DtoD"),
    Hook("cuMemcpyAtoD_v2", TO_DEVICE, *FROM_ARRAY, SIZE, direction="DtoD"),
    Hook("cuMemcpyAtoH_v2", TO_HOST, *FROM_ARRAY, SIZE, direction="DtoH"),
    Hook("cuMemcpyDtoA_v2", *TO_ARRAY, FROM_DEVICE, SIZE, direction="DtoD"),
    Hook("cuMemcpyHtoA_v2", *TO_ARRAY, FROM_HOST, SIZE, direction="HtoD"),
    Hook("cuMemcpyAtoHAsync_v2", TO_HOST, *FROM_ARRAY, SIZE, STREAM, direction="DtoH"),
    Hook("cuMemcpyHtoAAsync_v2", *TO_ARRAY, FROM_HOST, SIZE, STREAM, direction="HtoD"),
    Hook("cuMemcpy2D_v2", COPY_2D, direction="unified"),
    Hook("cuMemcpy2DUnaligned_v2", COPY_2D, direction="unified"),
    Hook("cuMemcpy2DAsync_v2", COPY_2D, STREAM, direction="unified"),
    Hook("cuMemcpy3D_v2", COPY_3D, direction="unified"),
    Hook("cuMemcpy3DAsync_v2", COPY_3D, STREAM, direction="unified"),
    Hook("cuMemcpy3DPeer", COPY_3D, direction="unified"),
    Hook("cuMemcpy3DPeerAsync", COPY_3D, STREAM, direction="unified"),
    Hook("cuMemcpy3DWithAttributesAsync", Skip, Word("flags"), STREAM, direction="unified"),
    Hook("cuMemcpyBatchAsync", *BATCH, Skip, STREAM, direction="unified"),
    Hook("cuMemcpyBatchAsync_v2", *BATCH, STREAM, direction="unified"),
    Hook("cuMemcpy3DBatchAsync", Word("copies"), Skip, Skip, Word("flags"), STREAM, direction="unified"),
    Hook("cuMemcpy3DBatchAsync_v2", Word("copies"), Skip, Word("flags"), STREAM, direction="unified"),
    *memsets(8),
    *memsets(16),
    *memsets(32),
    Hook("cuCtxSynchronize"),
    Hook("cuCtxSynchronize_v2", Pointer("context")),
    Hook("cuStreamSynchronize", STREAM),
    Hook("cuEventSynchronize", Pointer("event")),
    Hook("cuModuleLoad", MODULE, Skip),
    Hook("cuModuleLoadData", MODULE, Skip),
    Hook("cuModuleLoadDataEx", MODULE, *[Skip] * 4),
    Hook("cuModuleLoadFatBinary", MODULE, Skip),
    Hook("cuLibraryLoadData", LIBRARY, *[Skip] * 7),
    Hook("cuLibraryLoadFromFile", LIBRARY, *[Skip] * 7),
    Hook("cuModuleUnload", Pointer("module"), flags=UNLOADS),
    Hook("cuLibraryUnload", Pointer("library"), flags=UNLOADS),
    Hook("cuCtxDestroy_v2", Pointer("context"), flags=UNLOADS),
    Hook("cuDevicePrimaryCtxRelease_v2", Int("device"), flags=UNLOADS),
    Hook("cuDevicePrimaryCtxReset_v2", Int("device"), flags=UNLOADS),
)
