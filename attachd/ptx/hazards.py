"""Why a second copy of a module might not behave like the first."""

import re

from attachd.ptx.module import NAME, OPERAND, Module, Variable

# What the compiler makes for itself and never writes: string literals, initialisers and the math library's tables.
_COMPILERS_OWN = re.compile(r"\$str(\$\d+)?|__unnamed_\d+|__cudart_\w+|__const_\$.*|__T\d+|__PRETTY_FUNCTION__\$.*")
_DRIVERS_OWN = {"vprintf", "malloc", "free", "__assertfail"}  # their state belongs to the context
_CALL = re.compile(rf"(?<![\w.$%])call(?:\.uni)?\b\s*(?:\([^()]*\)\s*,\s*)?({NAME})", re.ASCII)


def _is_state(variable: Variable) -> bool:
    if variable.space in ("shared", "local"):
        return False
    return not (variable.initialised and _COMPILERS_OWN.fullmatch(variable.name))


def state_of(module: Module) -> list[str]:
    """A variable that no code uses holds none: C++ libraries leave many such."""
    used = module.reachable(module.functions)
    found = [name for name, variable in module.variables.items() if name in used and _is_state(variable)]
    return found + [name for function in module.functions.values() for name in module.inner_variables(function)]


def code_hazard(module: Module, kernel: str) -> str | None:
    for name in sorted(module.reachable([kernel]) & module.functions.keys()):
        function = module.functions[name]
        if not function.body and not module.uses(name) and name not in _DRIVERS_OWN:
            return f"it calls {name}, which is linked in from another module"
        body = module.body_of(function)
        if any(callee not in module.functions for callee in _CALL.findall(body)):
            return "it calls through a pointer, which would lead into the original module"
        if taken := set(OPERAND.findall(_CALL.sub(" ", body))) & module.functions.keys():
            return f"it takes the address of {min(taken)}, which would outlive the copy"
    return None
