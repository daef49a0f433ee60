"""`--gpu-time`: a guest of our own that has CUPTI time kernels and copies on the device."""

from pathlib import Path

from attachd.gpu_time.channel import CHANNEL_SIZE, PROBE, GpuTimeChannel, first_content
from attachd.loading.guest import ENTRY, Guest
from attachd.loading.library import Library, our_library
from attachd.process.modules import ProcessView
from attachd.protocol.errors import BadLibrary, CannotLoad, NoCupti
from attachd.protocol.text import from_job

__all__ = ["PROBE", "GpuTimeChannel", "guests_for"]

_TRACER = Path(__file__).with_name("tracer.so")
_RIVALS = {
    "libToolsInjection64.so": "Nsight Systems",
    "libcuda-injection.so": "Nsight Compute",
    "libsanitizer-collection.so": "Compute Sanitizer",
}


def guests_for(view: ProcessView, given: Library | None) -> tuple[Guest, ...]:
    """Two copies of CUPTI must never run in one job, so its own comes first, and then one that we left with it."""
    modules = (*view.modules, *view.guests)
    if not any(module.name == "libcuda.so.1" for module in modules):
        raise CannotLoad("it has not loaded the CUDA driver; leave --gpu-time out, or try when it has")
    if rival := next((_RIVALS[module.name] for module in modules if module.name in _RIVALS), None):
        raise CannotLoad(f"{rival} is in it, and CUPTI serves one tool at a time; leave --gpu-time out")
    if own := next((module for module in modules if module.exported("cuptiActivityGetNextRecord")), None):
        return (_tracer_for("" if own.is_program else own.name),)
    if given is None:
        raise NoCupti("it has not loaded CUPTI; name a libcupti.so that suits its driver with --cupti")
    if not given.defines("cuptiActivityGetNextRecord") or not given.elf.soname:
        raise BadLibrary(f"{given.name} is not CUPTI; give --cupti the toolkit's libcupti.so")
    cupti = Guest("cupti", given, stays_because="CUPTI cannot be unloaded, and serves the next --gpu-time")
    return cupti, _tracer_for(from_job(given.elf.soname))


def _tracer_for(cupti: str) -> Guest:
    return Guest(
        PROBE,
        our_library(_TRACER),
        ENTRY,
        channel_size=CHANNEL_SIZE,
        channel_content=first_content(cupti),
        stays_because="it records nothing more, but CUPTI may still hold its callbacks",
    )
