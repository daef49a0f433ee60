"""The rerouter, as a library to load with one plan."""

from pathlib import Path

from attachd.loading.guest import ENTRY, Guest
from attachd.loading.library import our_library
from attachd.ptx.plan import Plan
from attachd.rerouting.channel import PROBE
from attachd.rerouting.exchange import first_content

_REROUTER = Path(__file__).with_name("rerouter.so")


def guest_for(plan: Plan) -> Guest:
    content, size = first_content(plan)
    return Guest(
        PROBE,
        our_library(_REROUTER),
        ENTRY,
        interposes=True,
        channel_size=size,
        channel_content=content,
        stays_because="launches go to the originals again, but a rewritten kernel was still loading or might still "
        "run, so its module stays on the device",
    )
