"""The Python API of attachd; see docs/api.md. Names that start with an underscore are private.

with attachctl.Client() as client:
    client.attach([4312], probes=["cuda"])
    ...
    (target,) = client.detach([4312])
    client.save([target["recording"]], "job.attachd")
print(attachctl.report(["job.attachd"])["calls"])
"""

import importlib
from typing import TYPE_CHECKING

from attachctl._client import Client
from attachctl._types import Listing, Target
from attachd.protocol.errors import Error

if TYPE_CHECKING:
    from attachctl._events import Events, events
    from attachctl._report import report
    from attachctl._report_types import Report

__all__ = ["Client", "Error", "Events", "Listing", "Report", "Target", "events", "report"]

# Importing these would make every command a third slower to start.
_ON_FIRST_USE = {"Events": "_events", "events": "_events", "report": "_report", "Report": "_report_types"}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
