"""The parts of a report, in the order shown. A new one is a file, a line here, and its key in `Report`."""

from attachctl._sections import calls, communicators, gaps, in_flight, kernels, memory
from attachctl._sections.section import Section

SECTIONS: tuple[type[Section], ...] = (
    calls.Calls,
    kernels.Kernels,
    communicators.Communicators,
    memory.MemoryGrowth,
    in_flight.CallsInFlight,
    gaps.Gaps,
)
