"""Reads a function's machine code for the habits that a hook would break."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from iced_x86 import Decoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind
from iced_x86 import Register as R

from attachd.patching.x86_64 import ENDS_FLOW, JUMP_SIZE, branch_target

Peek = Callable[[int, int], bytes]

_MAX_INSTRUCTIONS = 20_000
_WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)


def jumps_into_prologue(code: bytes, code_address: int, function: range) -> bool:
    """Whether a branch in `code` would land inside our jump, or loop through the hook."""
    for instruction in Decoder(64, code, ip=code_address):
        target = branch_target(instruction)
        if target is not None and function.start <= target < function.start + JUMP_SIZE:
            is_loop = instruction.ip in function and instruction.flow_control != FlowControl.CALL
            if target != function.start or is_loop:
                return True
    return False


class FrameUse(NamedTuple):
    reads_return_address: bool
    stack_argument_bytes: int
    # It takes the address of a stack argument, so that its size does not show. va_start is let pass.
    reach_is_unknown: bool


class _State(NamedTuple):
    """The distances of rsp and rbp from the return address, where known."""

    ip: int
    rsp: int | None
    rbp: int | None

    def offset_of(self, register: object) -> int | None:
        return self.rsp if register == R.RSP else self.rbp if register == R.RBP else None


def frame_use(peek: Peek, function: range, follow_slot: Callable[[int], int | None]) -> FrameUse:
    """Follows direct branches and tail calls. What it finds is there, but it cannot find everything.

    `follow_slot` says where a jump through a GOT slot leads.
    """
    reads_return_address = maybe_variadic = False
    reach = 0
    pointers: dict[int, list[Instruction]] = {}
    info = InstructionInfoFactory()
    seen: set[int] = set()
    pending = deque([_State(function.start, 0, None)])
    while pending and len(seen) < _MAX_INSTRUCTIONS:
        state = pending.popleft()
        if state.ip in seen:
            continue
        seen.add(state.ip)
        instruction = Decoder(64, peek(state.ip, 15), ip=state.ip).decode()
        if instruction.is_invalid:
            continue
        offset = _stack_offset(instruction, state)
        reads_return_address |= offset == 0 and not instruction.has_lock_prefix  # `lock or [rsp], 0` is a fence
        if offset is not None and offset >= 8:
            reach = max(reach, offset // 8 * 8)
        if argument := _argument_pointed_at(instruction, state):
            pointers.setdefault(argument, []).append(instruction)
        maybe_variadic |= _stores(instruction) == R.R9 or _tests_vector_count(instruction)
        after = _step(instruction, state, info)
        flow = instruction.flow_control
        if flow in (FlowControl.CALL, FlowControl.INDIRECT_CALL):
            # Last, and never past the end: the callee may not return, and other code may follow it.
            if after.ip in function or instruction.mnemonic == Mnemonic.SYSCALL:
                pending.append(after)
            continue
        through_slot = flow == FlowControl.INDIRECT_BRANCH and instruction.is_ip_rel_memory_operand
        target = follow_slot(instruction.ip_rel_memory_address) if through_slot else branch_target(instruction)
        if target is not None:
            pending.appendleft(after._replace(ip=target))
        if flow not in (*ENDS_FLOW, FlowControl.EXCEPTION, FlowControl.INTERRUPT):
            # Padding follows a call that does not return, and leads into code with another stack depth.
            (pending.append if instruction.mnemonic == Mnemonic.NOP else pending.appendleft)(after)
    explained = all(any(_is_harmless(peek, each, maybe_variadic) for each in same) for same in pointers.values())
    return FrameUse(reads_return_address, reach, not explained)


def _argument_pointed_at(instruction: Instruction, state: _State) -> int | None:
    base = state.offset_of(instruction.memory_base)
    is_pointer = instruction.mnemonic == Mnemonic.LEA or instruction.memory_index != R.NONE
    if base is None or not is_pointer or instruction.mnemonic == Mnemonic.NOP:
        return None
    offset = base + _signed(instruction.memory_displacement)
    return offset if offset >= 8 else None


def _stores(instruction: Instruction) -> object:
    is_store = instruction.mnemonic == Mnemonic.MOV and instruction.op0_kind == OpKind.MEMORY
    return instruction.op1_register if is_store else None


def _tests_vector_count(instruction: Instruction) -> bool:
    return instruction.mnemonic == Mnemonic.TEST and instruction.op0_register == instruction.op1_register == R.AL


def _is_harmless(peek: Peek, pointer: Instruction, maybe_variadic: bool) -> bool:
    """va_start saves the argument registers and stores this pointer; realigning the stack keeps it."""
    if pointer.mnemonic != Mnemonic.LEA:
        return False
    following = list(Decoder(64, peek(pointer.next_ip, 48), ip=pointer.next_ip))
    if any(each.mnemonic == Mnemonic.AND and each.op0_register == R.RSP for each in following[:2]):
        return True
    return maybe_variadic and any(_stores(each) == pointer.op0_register for each in following)


def _displaced(instruction: Instruction, state: _State) -> int | None:
    base = state.offset_of(instruction.memory_base)
    if base is None or instruction.memory_index != R.NONE:
        return None
    return base + _signed(instruction.memory_displacement)


def _stack_offset(instruction: Instruction, state: _State) -> int | None:
    if instruction.mnemonic == Mnemonic.POP:
        return state.rsp
    # `lea` often points one past a local array, which may be where the return address lies.
    return None if instruction.mnemonic in (Mnemonic.LEA, Mnemonic.NOP) else _displaced(instruction, state)


def _step(instruction: Instruction, state: _State, info: InstructionInfoFactory) -> _State:
    rsp, rbp = state.rsp, state.rbp
    if instruction.mnemonic == Mnemonic.LEAVE:
        return _State(instruction.next_ip, None if rbp is None else rbp + 8, None)
    if rsp is not None and instruction.mnemonic != Mnemonic.CALL:
        rsp += instruction.stack_pointer_increment
    written = instruction.op0_register
    if written in (R.RSP, R.RBP, R.EBP) and info.info(instruction).op0_access in _WRITES:
        value = None if written == R.EBP else _new_offset(instruction, state)
        rsp, rbp = (value, rbp) if written == R.RSP else (rsp, value)
    return _State(instruction.next_ip, rsp, rbp)


def _new_offset(instruction: Instruction, state: _State) -> int | None:
    mnemonic, old = instruction.mnemonic, state.offset_of(instruction.op0_register)
    if mnemonic == Mnemonic.MOV and instruction.op1_kind == OpKind.REGISTER:
        return state.offset_of(instruction.op1_register)
    if mnemonic == Mnemonic.LEA:
        return _displaced(instruction, state)
    if mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES and old is not None:
        return old + _signed(instruction.immediate(1)) * (1 if mnemonic == Mnemonic.ADD else -1)
    return None


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def first_code_address_taken(code: bytes, address: int, text: range) -> int | None:
    """The first `lea` of an address in `text`."""
    for instruction in Decoder(64, code, ip=address):
        is_lea = instruction.mnemonic == Mnemonic.LEA and instruction.is_ip_rel_memory_operand
        if is_lea and instruction.ip_rel_memory_address in text:
            return instruction.ip_rel_memory_address
    return None


def only_computes(code: bytes, address: int) -> bool:
    """Whether a function calls nothing, locks nothing and touches no thread's variables, as memcpy and strlen do."""
    return not any(
        each.flow_control in (FlowControl.CALL, FlowControl.INDIRECT_CALL)
        or each.has_lock_prefix
        or each.mnemonic in (Mnemonic.SYSCALL, Mnemonic.CMPXCHG)
        or each.segment_prefix == R.FS
        for each in Decoder(64, code, ip=address)
    )
