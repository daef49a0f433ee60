"""Which of a job's functions to hook, for the probes and functions that were asked for."""

from dataclasses import dataclass

from attachd import probes
from attachd.interposer.layout import HookConfig, HookFlag, HookKind
from attachd.patching import inline
from attachd.patching.x86_64 import Prologue
from attachd.probes import func
from attachd.probes.declare import Hook, Probe
from attachd.process.elf import Symbol
from attachd.process.modules import Module, ProcessView
from attachd.protocol import FUNC_STACK_BYTES
from attachd.protocol.errors import CannotHook, NothingToProbe
from attachd.protocol.framing import Json
from attachd.recording.events import Failure, Field

_UNWINDER_QUESTIONS = {"_dl_find_object": HookKind.FIND_OBJECT, "dl_iterate_phdr": HookKind.ITERATE_PHDR}
_MEMORY_SHARING_FORKS = ("vfork", "clone")


@dataclass(frozen=True)
class Site:
    """One function to hook."""

    name: str
    module: Module
    prologue: Prologue
    config: HookConfig
    probe: str | None = None  # None: it supports the other hooks, and records nothing
    failure: Failure = "never"
    fields: tuple[Field, ...] = ()

    @property
    def for_unwinder(self) -> bool:
        return self.config.kind in _UNWINDER_QUESTIONS.values()


class Selection:
    def __init__(self, view: ProcessView, shadow_stack: bool) -> None:
        self._view = view
        self._shadow_stack = shadow_stack
        self._sites: dict[int, Site] = {}
        self.probes: dict[str, Json] = {}

    @property
    def sites(self) -> list[Site]:
        """The unwinder's come first: it must know our code before any thread can enter it."""
        return sorted(self._sites.values(), key=lambda site: not site.for_unwinder)

    def add_requested(self, probe_names: list[str] | None, funcs: list[str]) -> None:
        default = [] if funcs else list(probes.PROBES)
        for probe in probes.named(default if probe_names is None else probe_names):
            self._add_probe(probe)
        if funcs:
            hooked = {self._add_func(request): None for request in funcs}
            self.probes[func.NAME] = {"active": True, "reason": None, "functions": list(hooked)}
            self._add_support(dict.fromkeys(_MEMORY_SHARING_FORKS, HookKind.MARK_VFORK))
        self._add_support(_UNWINDER_QUESTIONS)

    def require_something(self) -> None:
        if not any(probe["active"] for probe in self.probes.values()):
            reasons = "; ".join(f"{name}: {probe['reason']}" for name, probe in self.probes.items())
            raise NothingToProbe(f"no probe applies ({reasons}); choose another --probe, or a --func")

    def _add_probe(self, probe: Probe) -> None:
        modules = list(filter(probe.is_library, self._view.modules))
        hooked: dict[str, None] = {}
        skipped: dict[str, CannotHook] = {}
        for module in modules:
            for hook in probe.hooks:
                if symbol := module.find(hook.symbol):
                    try:
                        self._add_declared(probe, hook, module, symbol)
                        hooked[hook.symbol] = None
                    except CannotHook as refusal:
                        skipped[hook.symbol] = refusal
        reason = "; ".join(f"{name} is not hooked: {refusal}" for name, refusal in skipped.items()) or None
        if not hooked and not skipped:
            reason = (
                f"its functions have no symbols in {modules[0].name}" if modules else f"{probe.library} is not loaded"
            )
        self.probes[probe.name] = {"active": bool(hooked), "reason": reason, "functions": list(hooked)}

    def _add_declared(self, probe: Probe, hook: Hook, module: Module, symbol: Symbol) -> None:
        library = range(0) if probe.internal_calls else range(module.start, module.end)
        config = HookConfig(HookKind.RECORD, hook.flags | _flags_for(module), hook.stack_bytes, library, hook.captures)
        site = Site(hook.symbol, module, self._examine(symbol), config, probe.name, probe.failure, hook.fields)
        self._sites.setdefault(symbol.address, site)

    def _add_func(self, request: str) -> str:
        module, name, symbol = func.resolve(self._view, request)
        if symbol.address in self._sites:
            return self._sites[symbol.address].name  # recorded once, by the probe that knows it best
        try:
            func.check_hookable(self._view, module, name, symbol)
            prologue = self._examine(symbol, func.NEIGHBOURHOOD)
        except CannotHook as refusal:
            raise CannotHook(f"cannot hook {name} in {module.name}: {refusal}; try a function near it") from None
        hook = func.declaration(name)
        flags = HookFlag.PROBE_STACK | _flags_for(module)
        config = HookConfig(HookKind.RECORD, flags, FUNC_STACK_BYTES, captures=hook.captures)
        self._sites[symbol.address] = Site(name, module, prologue, config, func.NAME, fields=hook.fields)
        return name

    def _add_support(self, kinds: dict[str, HookKind]) -> None:
        for module in self._view.modules:
            for name, kind in kinds.items():
                if (module.is_libc or module.is_loader) and (symbol := module.find(name)):
                    try:
                        self._sites[symbol.address] = Site(name, module, self._examine(symbol), HookConfig(kind))
                    except CannotHook as refusal:
                        raise CannotHook(f"every hook relies on one on {name}, but {refusal}") from None

    def _examine(self, symbol: Symbol, neighbourhood: int = 0) -> Prologue:
        prologue = inline.examine(self._view, symbol, neighbourhood=neighbourhood)
        if prologue.makes_call and self._shadow_stack:
            raise CannotHook("its first bytes make a call, which cannot be moved under a shadow stack")
        return prologue


def _flags_for(module: Module) -> HookFlag:
    return HookFlag.CHECK_PID if module.is_libc else HookFlag(0)
