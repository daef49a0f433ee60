"""Our declarations against NVIDIA's header. Too few parameters would lose a stack argument."""

import re
import subprocess

from attachd.probes import PROBES, cuda
from tests.support import rigs
from tests.support.build import ZIG

HOOKS = {hook.symbol: hook for name in ("cuda", "gpu_mem") for hook in PROBES[name].hooks}


def compile_against_header(source, *flags):
    include = rigs.fetched("cuda-headers", "**/include/cuda.h").parent
    command = [*ZIG, "cc", "-xc", f"-I{include}", "-w", *flags, "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def header_prototypes():
    prototypes = {}
    for defines in ([], ["-D__CUDA_API_VERSION_INTERNAL"], ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"]):
        text = compile_against_header("#include <cuda.h>", "-E", "-P", *defines)
        for name, parameters in re.findall(r"CUresult\s+(cu\w+)\s*\(([^()]*)\)\s*;", text):
            prototypes[name] = [] if parameters.strip() == "void" else [p.strip() for p in parameters.split(",")]
    return prototypes


def test_each_hook_has_the_parameters_that_the_header_has():
    prototypes = header_prototypes()
    assert {re.sub("_pt(sz|ds)$", "", symbol) for symbol in HOOKS} <= prototypes.keys()
    for symbol in HOOKS.keys() & prototypes.keys():
        assert len(HOOKS[symbol].parameters) == len(prototypes[symbol]), symbol
        for values, declared in zip(HOOKS[symbol].parameters, prototypes[symbol], strict=True):
            for value in values:
                follows_pointer = value.op.name != "VALUE"
                assert "*" in declared or not follows_pointer, (symbol, declared)
                if not value.member and declared.count("*") == follows_pointer and "CUlaunchConfig" not in declared:
                    is_narrow = bool(re.match(r"(unsigned int|int|CUdeviceptr_v1)\b", declared))
                    assert value.source_size == (4 if is_narrow else 8), (symbol, declared)


def test_each_structure_member_is_where_the_header_has_it():
    launch = ["gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes", "hStream"]
    copy = ["WidthInBytes", "Height", "Depth"]
    structures = {
        "CUlaunchConfig": (cuda.LAUNCH_CONFIG, launch),
        "CUDA_MEMCPY2D": (cuda.COPY_2D, copy[:2]),
        "CUDA_MEMCPY3D": (cuda.COPY_3D, copy),
        "CUDA_MEMCPY3D_PEER": (cuda.COPY_3D, copy),
    }
    checks = [
        f"_Static_assert(offsetof({name}, {member}) == {value.member} && "
        f'sizeof((({name} *)0)->{member}) == {value.source_size}, "{name}.{member}");'
        for name, (values, members) in structures.items()
        for value, member in zip(values, members, strict=True)
    ]
    assert len(checks) == 16
    compile_against_header("\n".join(["#include <stddef.h>", "#include <cuda.h>", *checks]), "-S", "-o", "-")
