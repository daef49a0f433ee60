"""What can go wrong with device code, by the name that `--json` gives it."""

from attachd.protocol.errors import Error


class BadDeviceCode(Error):
    """A fatbin, a cubin or PTX cannot be read."""


class UnknownKernel(Error):
    """No kernel has that name."""


class NoPtx(Error):
    """The kernel comes as machine code only."""


class UnknownPass(Error):
    """The pass is neither built in nor a file."""


class PassFailed(Error):
    """A pass crashed, hung, flooded, returned junk or reported an error."""


class CannotAssemble(Error):
    """The PTX is not valid, or the assembler is missing."""


class CannotReroute(Error):
    """Running a second copy of the kernel could change what the job computes."""
