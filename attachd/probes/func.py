"""`--func`: any function, about which we know nothing but its machine code."""

import re

from attachd.patching.x86_64_flow import frame_use
from attachd.probes.declare import RETURNS_POINTER, Hook, Word
from attachd.process.modules import Module, ProcessView
from attachd.process.symbols import STT_FUNC, Symbol
from attachd.protocol import FUNC_STACK_BYTES
from attachd.protocol.errors import CannotHook, UnknownSymbol

NAME = "func"
# Hand-written code may enter a function in its middle, and does so from nearby.
NEIGHBOURHOOD = 4096

_CUDA_HOMES = {r"cu[A-Z]": r"libcuda\.so", r"cuda[A-Z]": r"libcudart[-.]"}

_UNHOOKABLE = {
    "it returns twice": "vfork setjmp _setjmp sigsetjmp __sigsetjmp savectx getcontext swapcontext clone",
    "it can stand for any system call, also one that returns twice": "syscall",
    "it looks at its caller": "dlsym dlvsym dlopen dlmopen dl_iterate_phdr backtrace mcount _mcount __fentry__",
    "attachd itself answers it while attached": "_dl_find_object",
    "it has a calling convention of its own": "_start __tls_get_addr __restore_rt __morestack __rust_probestack",
}
_UNHOOKABLE_PATTERNS = {
    "it looks at its caller": re.compile(r"_Unwind_.*|unw_.*|_UL?x86_64_.*"),
    "it has a calling convention of its own": re.compile(
        r"_dl_runtime_.*|_dl_tlsdesc_.*|__x86[._].*thunk.*|__llvm_retpoline.*|.*\.cold(\.\d+)?"
    ),
    "it switches stacks": re.compile(r"(jump|ontop)_fcontext"),
}


def declaration(symbol: str) -> Hook:
    return Hook(symbol, *(Word(f"arg{position}") for position in range(4)), flags=RETURNS_POINTER)


def resolve(view: ProcessView, request: str) -> list[tuple[Module, str, Symbol]]:
    """Finds `[LIB:]SYMBOL` as the loader would, or failing that among the symbols that are not exported."""
    if "::" in request:
        raise UnknownSymbol(f"{request} is a C++ name; give the mangled one, as `nm` prints it")
    library, _, name = request.rpartition(":")
    if not name:
        raise UnknownSymbol(f"{request} names no function; write SYMBOL or LIBRARY:SYMBOL")
    modules = [module for module in view.modules if not library or _is_called(module, library)]
    if not modules:
        raise UnknownSymbol(f"it has not loaded {library}; `attachctl inspect` lists its libraries")
    # Wheels bring their own copies of CUDA's libraries, each loaded privately, beside wrappers and stubs.
    for pattern, soname in _CUDA_HOMES.items() if not library else ():
        homes = [module for module in modules if re.match(pattern, name) and re.match(soname, module.name)]
        if found := [(module, name, symbol) for module in homes if (symbol := module.exported(name))]:
            return found
    for module in modules:
        if symbol := module.exported(name):
            return [(module, name, symbol)]
    for module in modules:
        match module.internal(name):
            case [symbol]:
                return [(module, name, symbol)]
            case [_, _, *_]:
                raise UnknownSymbol(f"{module.name} has several functions called {name}; choose another")
    place = library or "the program or its libraries"
    raise UnknownSymbol(f"there is no {name} in {place}; check with `nm` that it is neither inlined nor stripped")


def _is_called(module: Module, library: str) -> bool:
    """libcuda, libcuda.so and libcuda.so.1 all mean the same."""
    names = (module.name, module.file_name, module.path)
    return any(name == library or name.startswith((f"{library}.", f"lib{library}.")) for name in names)


def check_hookable(view: ProcessView, module: Module, name: str, symbol: Symbol) -> None:
    # By address too, since the C library has other names for the same code.
    listed = (other for names in _UNHOOKABLE.values() for other in names.split() if module.is_libc)
    aliases = [other for other in listed if (alias := module.find(other)) and alias.address == symbol.address]
    for reason in filter(None, map(_reason_against, (name, *aliases))):
        raise CannotHook(reason)
    if ("." in name or "_cgo" in name) and module.internal("runtime.morestack_noctxt.abi0"):
        raise CannotHook("it is Go code, whose runtime moves stacks and would not know our frame")
    if symbol.type == STT_FUNC:  # an IFUNC's own code only chooses
        check_code(view, symbol)


def check_code(view: ProcessView, symbol: Symbol) -> None:
    def follow_slot(slot: int) -> int | None:
        """A function that ends by jumping to another hands it our frame as its caller."""
        importer = view.module_at(slot)
        if not (imported := importer and importer.imported_at(slot)):
            return None
        if reason := _reason_against(imported):
            raise CannotHook(f"it ends in {imported}, and {reason}")
        found = next(filter(None, (each.exported(imported) for each in view.modules)), None)
        return found.address if found and found.type == STT_FUNC else None

    use = frame_use(view.memory.peek, range(symbol.address, symbol.address + symbol.size), follow_slot)
    if use.reads_return_address:
        raise CannotHook("it looks at its caller")
    if use.stack_argument_bytes > FUNC_STACK_BYTES or use.reach_is_unknown:
        how = "may take" if use.stack_argument_bytes <= FUNC_STACK_BYTES else "takes"
        raise CannotHook(f"it {how} more than the {FUNC_STACK_BYTES} bytes of stack arguments that a hook forwards")


def _reason_against(name: str) -> str | None:
    reasons = [reason for reason, names in _UNHOOKABLE.items() if name in names.split()]
    reasons += [reason for reason, pattern in _UNHOOKABLE_PATTERNS.items() if pattern.fullmatch(name)]
    return reasons[0] if reasons else None
