"""The words in which probes declare their hooks, and the boilerplate that follows from a declaration.

A Hook lists every parameter in order, since the count decides how much of the stack is forwarded.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from attachd.interposer.layout import MAX_CAPTURES, Capture, CaptureOp, HookFlag
from attachd.process.modules import Module
from attachd.recording.events import Failure, Field, Role

_ARGUMENT_REGISTERS = 6


@dataclass(frozen=True)
class Value:
    """One thing to record."""

    name: str
    role: Role = "value"
    source_size: int = 8
    size: int = 8
    op: CaptureOp = CaptureOp.VALUE
    member: int = 0
    length_source: int = 0
    # 32 bits wide in the functions that came before `_v2`.
    widened: bool = False


Parameter = tuple[Value, ...]
Skip: Parameter = ()


def Word(name: str) -> Parameter:
    return (Value(name),)


def Int(name: str, size: int = 4) -> Parameter:
    return (Value(name, source_size=4, size=size),)


def Pointer(name: str) -> Parameter:
    return (Value(name, "address"),)


def Device(name: str) -> Parameter:
    return (Value(name, "address", widened=True),)


def Kernel(name: str) -> Parameter:
    return (Value(name, "kernel"),)


def Bytes(name: str) -> Parameter:
    """Several in one hook multiply, as width and height do."""
    return (Value(name, "bytes", widened=True),)


def At(member: int, parameter: Parameter) -> Parameter:
    """A member of the structure that the argument points to. Join members with +."""
    return tuple(replace(value, op=CaptureOp.READ, member=member) for value in parameter)


def Out(name: str, kind: Callable[[str], Parameter] = Device) -> Parameter:
    """What the call stores through the pointer."""
    return At(0, kind(name))


def TotalBytes(name: str, length_position: int) -> Parameter:
    """The sum of an array of sizes."""
    return (Value(name, "bytes", op=CaptureOp.SUM, length_source=length_position),)


class Hook:
    def __init__(self, symbol: str, *parameters: Parameter, returns_pointer: bool = False) -> None:
        self.symbol = symbol
        self.parameters = parameters
        self.flags = HookFlag(0) if returns_pointer else HookFlag.RESULT_IS_INT
        self.stack_bytes = 8 * max(0, len(parameters) - _ARGUMENT_REGISTERS)
        fields: list[Field] = []
        captures: list[Capture] = []
        for position, parameter in enumerate(parameters):
            for v in parameter:
                offset = sum(field.size for field in fields)
                fields.append(Field(v.name, v.role, offset, v.size))
                captures.append(Capture(v.op, position, v.source_size, v.length_source, offset, v.size, v.member))
        if len(captures) > MAX_CAPTURES:
            raise ValueError(f"{symbol} records more than {MAX_CAPTURES} values")
        self.fields, self.captures = tuple(fields), tuple(captures)


@dataclass(frozen=True)
class Probe:
    name: str
    library: str  # for people
    is_library: Callable[[Module], bool]
    failure: Failure
    hooks: tuple[Hook, ...]
    # Whether to record the calls that the library makes to its own functions.
    internal_calls: bool


def driver_probe(name: str, *declared: Hook) -> Probe:
    """A probe on the CUDA driver, with every variant of each hook. A driver has only some of them."""
    hooks = tuple(
        Hook(hook.symbol + suffix, *hook.parameters)
        for hook in (*declared, *_first_versions(declared))
        for suffix in ("", "_ptsz", "_ptds")
    )
    return Probe(name, "libcuda.so.1", _is_driver, "nonzero", hooks, internal_calls=False)


def _is_driver(module: Module) -> bool:
    return module.name == "libcuda.so.1"


def _first_versions(declared: tuple[Hook, ...]) -> Iterator[Hook]:
    symbols = {hook.symbol for hook in declared}
    for hook in declared:
        if (symbol := hook.symbol.removesuffix("_v2")) not in symbols:
            yield Hook(symbol, *map(_narrowed, hook.parameters))


def _narrowed(parameter: Parameter) -> Parameter:
    if any(value.member for value in parameter):
        return Skip  # the structure had another layout
    return tuple(replace(value, source_size=4) if value.widened else value for value in parameter)
