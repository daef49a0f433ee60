"""Live rerouting on a real card: `make test-gpu`."""

import pytest

from attachctl._demo.story import has_gpu
from tests.ptx import samples
from tests.rerouting.rig import results
from tests.support.jobs import wait_until

pytestmark = pytest.mark.gpu

BLOCKS, THREADS = 40, 128  # as in kernels.cu
KERNELS = ("add", "void reverse<128>(unsigned int*)")


@pytest.fixture(autouse=True, scope="module")
def _card():
    if not has_gpu():
        pytest.skip("needs an NVIDIA GPU and its driver")


def program(*flags):
    from cuda.bindings import driver

    driver.cuInit(0)
    attribute = driver.CUdevice_attribute
    parts = (
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )
    return samples.compiled(
        "-arch=sm_" + "".join(str(driver.cuDeviceGetAttribute(part, 0)[1]) for part in parts), *flags
    )


def rerouted(daemon, job):
    return [each["launches"].get("rerouted", 0) for each in daemon.target(job.pid)["probes"]["pass"]["kernels"]]


@pytest.mark.parametrize("loading", ["LAZY", "EAGER"])
def test_the_counter_is_grid_times_block_and_results_are_unchanged(daemon, start, loading):
    job = start(program(), "launch", env={"CUDA_MODULE_LOADING": loading})
    expected = job.ask("run")
    assert expected.startswith("cudaSuccess")
    for _ in range(2):
        target = daemon.attach(job.pid, passes=["count-threads", "time-blocks"], kernel="^add$|reverse")

        def has_run_enough():
            assert job.ask("run") == expected
            return min(rerouted(daemon, job)) >= 10  # the first may come while the copy loads

        wait_until(has_run_enough)
        assert job.ask("graph") == expected
        assert daemon.detach(job.pid)["state"] == "detached"
        assert job.ask("run") == job.ask("graph") == expected

        for found in map(results(daemon, target).get, KERNELS):
            launches = found["launches"]
            assert (
                found["exact"] and launches["captured"] == 1 and launches.keys() <= {"rerouted", "captured", "loading"}
            )
            assert found["threads"] == launches["rerouted"] * BLOCKS * THREADS
            assert sum(sm["blocks"] for sm in found["sms"]) == launches["rerouted"] * BLOCKS
            assert {block["index"] for block in found["blocks"]} == set(range(BLOCKS))
            assert len(found["sms"]) > 1 and all(sm["max_ns"] < 10**9 for sm in found["sms"])


def test_a_module_with_state_is_refused(daemon, start):
    job = start(program("-DSTATE"), "launch")
    target = daemon.try_attach(job.pid, passes=["count-threads"], kernel="^add$")
    assert target["error"]["name"] == "CannotReroute" and job.ask("run").startswith("cudaSuccess")
