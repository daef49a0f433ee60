"""The inline patcher: a jump at the function's entry, which catches every caller however it got there."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from attachd.interposer.layout import TOKEN_BYTES
from attachd.patching import x86_64
from attachd.patching.x86_64 import ENTRY_SIZE, JUMP_SIZE, REACH, TRAMPOLINE_SIZE, Prologue
from attachd.patching.x86_64_flow import jumps_into_prologue
from attachd.process.elf import STT_FUNC, STT_GNU_IFUNC, Symbol
from attachd.process.maps import PAGE, Maps, page_up
from attachd.process.memory import Memory
from attachd.process.modules import ProcessView
from attachd.protocol.errors import CannotHook

_CONTEXT_BYTES = 32
_MAX_FUNCTION_BYTES = 1 << 20
_ISLAND_HEADER = TOKEN_BYTES + 16  # the token, then the address of the interposer's entry
_SLOT_SIZE = ENTRY_SIZE + TRAMPOLINE_SIZE


class PatchState(Enum):
    OURS = auto()
    ABSENT = auto()
    OVERWRITTEN = auto()


@dataclass(frozen=True)
class Patch:
    name: str
    address: int
    original: bytes
    jump: bytes
    inode: int
    file_offset: int
    # An answer to the unwinder, which goes in first and comes out last.
    for_unwinder: bool
    # The instructions that begin inside the jump, each with its copy in the trampoline.
    moves: tuple[tuple[int, int], ...]

    def state(self, memory: Memory) -> PatchState:
        found = memory.peek(self.address, JUMP_SIZE)
        if found == self.jump:
            return PatchState.OURS
        return PatchState.ABSENT if found in (self.original, b"") else PatchState.OVERWRITTEN

    def library_is_loaded(self, maps: Maps) -> bool:
        mapping = maps.at(self.address)
        if mapping is None:
            return False
        return (mapping.inode, mapping.offset + self.address - mapping.start) == (self.inode, self.file_offset)

    def apply(self, memory: Memory) -> None:
        memory.write(self.address, self.jump)

    def undo(self, memory: Memory) -> None:
        if self.state(memory) is PatchState.OURS:
            memory.write(self.address, self.original)


def examine(view: ProcessView, symbol: Symbol, *, neighbourhood: int = 0) -> Prologue:
    """Raises CannotHook unless the function can take a jump. `neighbourhood` widens the search for
    branches into it, for code that may be written by hand."""
    if symbol.type == STT_GNU_IFUNC:
        raise CannotHook("the loader chooses among several versions of it (IFUNC); name the one in use")
    mapping = view.maps.at(symbol.address)
    if symbol.type != STT_FUNC or mapping is None or "x" not in mapping.permissions:
        raise CannotHook("it is not a function")
    if not mapping.private_code:
        raise CannotHook("its code is mapped shared, so a patch would reach the file")
    if symbol.address % PAGE > PAGE - JUMP_SIZE:
        raise CannotHook("its first bytes straddle two pages, and so cannot be written in one step")
    function = range(symbol.address, symbol.address + min(symbol.size, _MAX_FUNCTION_BYTES))
    prologue = Prologue.decode(symbol.address, view.memory.peek(symbol.address, _CONTEXT_BYTES))
    before = max(mapping.start, function.start - neighbourhood)
    for start, end in ((before, function.start), (function.start, min(mapping.end, function.stop + neighbourhood))):
        if jumps_into_prologue(view.memory.peek(start, end - start), start, function):
            raise CannotHook("a branch leads into its first bytes")
    prologue.relocate(symbol.address + PAGE)  # a trial, while a refusal still costs only this one function
    return prologue


def reach_of(prologue: Prologue) -> range:
    """Where its trampoline may lie."""
    return range(max(prologue.referenced) - REACH, min(prologue.referenced) + REACH)


class Slot(NamedTuple):
    trampoline: int
    jump: bytes
    moves: tuple[tuple[int, int], ...]


class Island:
    """The entries and trampolines for functions that lie near each other."""

    def __init__(self, start: int, token: bytes, interposer_entry: int) -> None:
        self.start = start
        self.code = token.ljust(TOKEN_BYTES, b"\0") + interposer_entry.to_bytes(16, "little")

    @staticmethod
    def size_for(functions: int) -> int:
        return page_up(_ISLAND_HEADER + functions * _SLOT_SIZE)

    def add(self, hook: int, prologue: Prologue) -> Slot:
        entry = self.start + len(self.code)
        trampoline, moves = prologue.relocate(entry + ENTRY_SIZE)
        self.code += x86_64.hook_entry(hook, entry, self.start + TOKEN_BYTES) + trampoline
        del moves[prologue.address]
        return Slot(entry + ENTRY_SIZE, x86_64.jump(prologue.address, entry), tuple(moves.items()))
