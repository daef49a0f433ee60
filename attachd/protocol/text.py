"""Keeps names and paths that a job chose from acting on a terminal or a log."""


def printable(text: str) -> str:
    """Spells out control characters, direction overrides and undecodable bytes as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def from_job(raw: bytes) -> str:
    """Decodes a job's bytes to a string that is valid in JSON."""
    return raw.decode(errors="backslashreplace")
