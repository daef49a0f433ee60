"""The parts of a report, in the order shown. A new one is a file, a line here, and its key in `Report`."""

from attachctl._sections import calls, communicators, files, gaps, in_flight, kernels, memory, passes, waits
from attachctl._sections.section import Section

SECTIONS: tuple[type[Section], ...] = (
    calls.Calls,
    kernels.Kernels,
    passes.Passes,
    communicators.Communicators,
    memory.MemoryGrowth,
    files.Files,
    waits.ThreadWaits,
    in_flight.CallsInFlight,
    gaps.Gaps,
)
