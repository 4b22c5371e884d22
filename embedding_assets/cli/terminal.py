"""Prints to the terminal. Keys, captions and reasons are data, so markup is never interpreted."""

import json
import os
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


_BREAKS = re.compile(r"[\t\n\u2028\u2029]")


def escape_controls(text: str, encoding: str | None = None) -> str:
    """Escape the control characters in `text`, and the characters that `encoding` lacks."""
    plain = _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return plain.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def say(text: str = "") -> None:
    print(escape_controls(text, sys.stdout.encoding))


def remark(text: str = "") -> None:
    """Print to standard error, which leaves standard output for the result."""
    print(escape_controls(text, sys.stderr.encoding), file=sys.stderr)


def print_error(error: object) -> None:
    remark(f"error: {error}")


def say_json(value: object) -> None:
    print(json.dumps(value))


def size(count: float) -> str:
    """Format a number of bytes, such as `1.5 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def aligned(rows: list[list[str]]) -> list[str]:
    """Format rows as indented lines, with their cells aligned in columns."""
    rows = [
        [_BREAKS.sub(lambda found: ascii(found[0])[1:-1], cell) for cell in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shown(path: object) -> str:
    """Return a path for display, relative to the working folder if inside it. A str is
    unchanged."""
    if isinstance(path, str) or "://" in str(path):
        return str(path)
    relative = os.path.relpath(str(path))
    return str(path) if relative.startswith("..") else relative


def changes_text(changes: dict[str, int] | None) -> str:
    if changes is None:
        return "the version before it could not be read"
    return ", ".join(f"{count:,} {kind}" for kind, count in changes.items())
