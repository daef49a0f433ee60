"""Checks the parameters of a Varlink call."""

from attachd.protocol.framing import Json


class VarlinkError(Exception):
    """One of org.varlink.service's errors."""

    def __init__(self, name: str, **parameters: str) -> None:
        super().__init__(name)
        self.reply = {"error": f"org.varlink.service.{name}", "parameters": parameters}


class Parameters:
    def __init__(self, given: Json, known: tuple[str, ...]) -> None:
        self._given = given
        for name in given:
            if name not in known:
                raise _invalid(name)

    def _optional(self, name: str, *types: type) -> object:
        value = self._given.get(name)
        if value is not None and type(value) not in types:
            raise _invalid(name)
        return value

    def flag(self, name: str) -> bool:
        return bool(self._optional(name, bool))

    def number(self, name: str) -> float | None:
        value = self._optional(name, int, float)
        return value if isinstance(value, int | float) else None

    def integer(self, name: str) -> int:
        if not isinstance(value := self._optional(name, int), int):
            raise _invalid(name)
        return value

    def has(self, name: str) -> bool:
        return self._given.get(name) is not None

    def text(self, name: str) -> str:
        """Any, also none."""
        value = self._optional(name, str) or ""
        if not isinstance(value, str) or "\0" in value or any("\ud800" <= each <= "\udfff" for each in value):
            raise _invalid(name)
        return value

    def string(self, name: str) -> str:
        if not _is_text(value := self._given.get(name)):
            raise _invalid(name)
        return str(value)

    def integers(self, name: str) -> list[int] | None:
        values = self._optional(name, list)
        if not isinstance(values, list):
            return None
        if any(type(value) is not int for value in values):
            raise _invalid(name)
        return list(dict.fromkeys(values))

    def strings(self, name: str) -> list[str] | None:
        values = self._optional(name, list)
        if not isinstance(values, list):
            return None
        if not all(map(_is_text, values)):
            raise _invalid(name)
        return list(dict.fromkeys(values))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != "" and value.isprintable()


def _invalid(name: str) -> VarlinkError:
    return VarlinkError("InvalidParameter", parameter=name)
