"""The Python API of attachd; see docs/api.md. Names that start with an underscore are private.

with attachctl.Client() as client:
    client.attach([4312], probes=["cuda"])
    ...
    (target,) = client.detach([4312])
    client.save([target["recording"]], "job.attachd")
print(attachctl.report(["job.attachd"])["calls"])
"""

from attachctl._client import Client
from attachctl._events import Events, events
from attachctl._report import report
from attachctl._report_types import Report
from attachctl._types import Listing, Target
from attachd.protocol.errors import Error

__all__ = ["Client", "Error", "Events", "Listing", "Report", "Target", "events", "report"]
