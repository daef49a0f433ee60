"""The main job on a real card: `make test-gpu`."""

import importlib.util
import json
import shutil
import subprocess

import pytest

from attachctl._demo.story import has_gpu
from tests.support.build import TARGETS

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, scope="module")
def _card():
    if not has_gpu():
        pytest.skip("needs an NVIDIA GPU and its driver")


def launches_in_two_attachments(daemon, job):
    """Also checks that the job's result is the same attached, and that a detach leaves it as it was."""
    result, counts = job.ask("run"), []
    for _ in range(2):
        before = job.snapshot()
        daemon.attach(job.pid)
        daemon.detach(job.pid)
        assert job.snapshot() == before

        daemon.attach(job.pid)
        assert job.ask("run") == result
        report = daemon.report(daemon.detach(job.pid))
        assert job.snapshot()["code bytes"].items() >= before["code bytes"].items()
        assert (report["dropped"], report["complete"]) == (0, True)
        assert not any(call["errors"] for call in report["calls"] if "Launch" in call["name"])
        assert not any(kernel["name"].startswith("0x") for kernel in report["kernels"])
        counts.append(sum(kernel["count"] for kernel in report["kernels"]))
    return counts


def test_the_demo_runs_on_the_card(daemon):
    demo = daemon.json("demo")
    assert demo["unchanged"] and not demo["simulated"]


@pytest.mark.parametrize("library", ["torch", "triton"])
def test_launch_counts_match_torch_profiler(daemon, start, library):
    if not all(map(importlib.util.find_spec, ("torch", library))):
        pytest.skip(f"needs {library} with CUDA: run `make test-gpu`")
    job = start("gpu_launches.py", library)
    counts = launches_in_two_attachments(daemon, job)
    assert counts == [int(job.ask("profile"))] * 2


def test_a_program_with_static_cudart(daemon, start, tmp_path):
    if not (nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
        pytest.skip("needs nvcc: install the CUDA toolkit")
    source, program = TARGETS / "static_cudart.cu", tmp_path / "static_cudart"
    subprocess.run([nvcc, "-cudart=static", "-arch=native", source, "-o", program], check=True)
    job = start(program)
    assert job.ask("run") == str(10_000 * 2 * 32)
    assert launches_in_two_attachments(daemon, job) == [10_000, 10_000]


def test_names_and_memory_agree_with_torch(daemon, start):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch with CUDA: run `make test-gpu`")
    job = start("gpu_launches.py", "torch")
    (device,) = daemon.inspect(job.pid)["devices"] or [None]  # NVML shows no PIDs from inside a container
    daemon.attach(job.pid)
    job.ask("run")
    grown = int(job.ask("grow"))
    report = daemon.report(daemon.detach(job.pid))
    (memory,) = (row for row in report["memory"] if row["kind"] == "device")
    assert memory["net_bytes"] == grown > 0
    assert memory["baseline_bytes"] == (device and device["used_bytes"])
    ours = {kernel["name"] for kernel in report["kernels"] if not kernel["name"].startswith("_Z")}
    assert ours and ours <= set(json.loads(job.ask("names")))


def test_gpu_time_agrees_with_torch_profiler_and_makes_way_for_it(daemon, start):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch with CUDA: run `make test-gpu`")
    job = start("gpu_launches.py", "torch")
    result, counts = job.ask("run"), []
    for _ in range(2):
        daemon.attach(job.pid, gpu_time=True)
        assert job.ask("run") == result
        target = daemon.try_detach(job.pid)
        assert (target["state"], target["dropped"]) == ("resident", 0)
        launches = {event["correlation"]: event for event in daemon.events(target, "launch")}
        kernels = daemon.events(target, "kernel")
        assert all(
            each["duration"] and each["start"] > launches[each["correlation"]]["start"] - 1e5 for each in kernels
        )
        counts.append(len(kernels))
    assert counts == [int(job.ask("profile"))] * 2


def test_nccl_and_graphs_on_the_card(daemon, start):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch with CUDA: run `make test-gpu`")
    job = start("gpu_launches.py", "torch")
    result = job.ask("collectives")
    daemon.attach(job.pid)
    assert job.ask("collectives") == result
    job.ask("graph")  # captured with our hooks, and their queries, in place
    calls = daemon.calls(daemon.detach(job.pid))
    assert (calls["ncclAllReduce"]["count"], calls["ncclAllReduce"]["bytes"]) == (10, 10 * 4096)
    assert sum(call["count"] for name, call in calls.items() if name.startswith("cuGraphLaunch")) == 5
