"""The main job on a real card: `make test-gpu`."""

import importlib.util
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
