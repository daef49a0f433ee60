"""Finds a CUPTI for a job that has not loaded one. Here, because it opens paths that the job chose."""

import glob
import os

from attachctl._types import Target

# From the folder of one of CUDA's libraries: in wheels of CUDA 13 and of 12, and in a toolkit.
_NEARBY = (".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64")


def find_cupti(job: Target) -> str | None:
    """The copy that came with the job's CUDA libraries, else this machine's toolkit's."""
    paths = (
        each["path"] for each in job.get("libraries", ()) if each["name"].startswith(("libcu", "libnv", "libnccl"))
    )
    folders = [f"/proc/{job['pid']}/root{os.path.dirname(path)}" for path in paths]
    folders.append(f"{os.environ.get('CUDA_HOME') or '/usr/local/cuda'}/lib64")
    for folder in dict.fromkeys(folders):
        for nearby in _NEARBY:
            if found := glob.glob(f"{glob.escape(folder)}/{nearby}/libcupti.so.[0-9][0-9]*"):
                return min(found, key=len)
    return None
