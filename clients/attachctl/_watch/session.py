"""The wait that `record` and `diagnose` share."""

from contextlib import nullcontext

from attachctl._following import Following
from attachctl._progress import Interrupts, Progress
from attachctl._watch.watcher import Watcher
from attachd.recording.chunks import Chunk

_TICK_SECONDS = 0.1


def watch(job: Following, seconds: float | None, interrupts: Interrupts, *, sample: bool) -> list[Chunk]:
    """Returns the notes that the samples make."""
    with Watcher() if sample else nullcontext() as watcher, Progress(seconds) as progress:
        if watcher:
            watcher.start(job.targets)
        for elapsed in job.ticks(_TICK_SECONDS, interrupts):
            if watcher:
                watcher.watch(job.targets)
            progress.show(elapsed, job.targets)
    notes = watcher.notes if watcher else {}
    return [Chunk.note(int(recording, 16), note) for recording in notes for note in notes[recording]]
