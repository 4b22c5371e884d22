"""Extracts candidate captions from a row, whose cells may be texts, lists or objects."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from embedding_assets.core.errors import SampleError, unknown
from embedding_assets.sources.base import as_texts

CAPTION_COLUMNS = ("caption", "text", "prompt", "captions", "description")
"""The source columns that usually hold the caption, likeliest first."""

_PRINTED = re.compile(
    r"""(?s)\s*(\[\s*(["'{\[].*["'}\]],?\s*)?\]|\(["'].*["'],?\)|\{\s*["'].*\})\s*"""
)


_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_OF_TEXTS = re.compile(rf"(?s)\s*\[\s*(?:(?:{_QUOTED})\s*+,?\s*+)*+\]\s*")
_ASSISTANT = ("assistant", "gpt", "model", "bot")


def printed_list(cell: object) -> list[str] | None:
    """Parse a list of texts that pandas, NumPy or JSON printed into a cell, or else return None."""
    if not (isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell)):
        return None
    with suppress(ValueError):
        return list(json.loads(cell))
    with suppress(ValueError, SyntaxError):  # NumPy prints no commas, so each text is read alone.
        return [ast.literal_eval(text) for text in re.findall(_QUOTED, cell, re.DOTALL)]
    return None


def turns(value: object, role: str = "assistant") -> list[str] | None:
    """Return what one role says in a chat record. None if the value is not a chat."""
    if not (isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value)):
        return None
    said, roles = [], _ASSISTANT if role in _ASSISTANT else (role,)
    for turn in value:
        speaker = turn.get("role") or turn.get("from")
        if not isinstance(speaker, str) or not turn.keys() & {"content", "value"}:
            return None
        content = turn.get("content") or turn.get("value")
        parts = content if isinstance(content, list) else [content]
        texts = as_texts([part.get("text") if isinstance(part, dict) else part for part in parts])
        said += ["\n".join(texts)] if texts and speaker.lower() in roles else []
    return said


def leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    """Yield each scalar inside a cell, with its dotted name. A list's elements share one name."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for element in value:  # Arrow gives a map as a list of pairs.
            yield from leaves(dict([element]) if isinstance(element, tuple) else element, path)
    elif value is not None and value == value:
        yield path, value


def parsed(value: object) -> object:
    """Parse a cell that holds JSON or a printed Python object. Return any other cell unchanged."""
    if isinstance(value, str) and _PRINTED.fullmatch(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(value.strip())))
    return value


def is_inside(name: str, column: str) -> bool:
    """Return whether `name` is a dotted path into `column`, as `caption.raw` is into `caption`."""
    return name.casefold().startswith(column.casefold() + ".")


class Captions:
    """Extracts the captions of many rows, and collects warnings about what looked wrong."""

    def __init__(self) -> None:
        self._printed: str | None = None
        self._found: set[str] = set()
        self._instead: dict[str, list[str]] = {}

    def candidates(self, row: Mapping[str, Any], name: str, origin: str) -> list[str]:
        """Return a row's texts under `name`: a source column, or a path such as `caption.raw`."""
        value, (column, _, part) = row.get(name), name.partition(".")
        role = "assistant" if name in row or part.startswith(("content", "value")) else part
        chat = parsed(value if name in row else row.get(column))
        if (texts := printed_list(value)) is not None or (texts := turns(chat, role)) is not None:
            self._found.add(name)
            return texts
        if isinstance(value, str):
            self._found.add(name)
            return [self.checked(value, origin)]
        if name in row or "." not in name:
            inside = list(leaves(value, name))
        else:
            columns = (column for column in row if is_inside(name, column))
            inside = [leaf for column in columns for leaf in leaves(parsed(row[column]), column)]
        texts = as_texts([leaf for path, leaf in inside if path.casefold() == name.casefold()])
        paths = list(dict.fromkeys(path for path, _ in inside))
        if deeper := [path for path in paths if is_inside(path, name)]:
            raise SampleError(
                "bad_text",
                f"{name!r} is an object, not a text; under `source:` name one of "
                f"{', '.join(deeper[:10])}",
            )
        if texts:
            self._found.add(name)
        elif paths:
            self._instead.setdefault(name, paths)
        return [self.checked(text, origin) for text in texts]

    def are_plain(self, name: str, cells: list[str | None], longest: int) -> bool:
        """Return whether a source column's texts are all short enough and need no warning."""
        if texts := [cell for cell in cells if cell is not None]:
            self._found.add(name)
        return max(map(len, texts), default=0) <= longest and not any(
            map(_PRINTED.fullmatch, texts)
        )

    def checked(self, text: str, origin: str) -> str:
        """Return `text`, and note a warning if it is the first that looks like a printed object."""
        if self._printed is None and _PRINTED.fullmatch(text):
            self._printed = (
                f"{origin}: the caption looks like a printed object, and is used as one text, "
                "brackets and all. To use a part of it, name its key, as in `caption.raw`."
            )
        return text

    def unknown_names(self) -> list[str]:
        """Return a message for each dotted name that no row had."""
        return [
            f"{unknown('column', name, paths)} Correct the name under `source:`."
            for name, paths in self._instead.items()
            if name not in self._found
        ]

    def warnings(self) -> list[str]:
        return [*filter(None, [self._printed]), *self.unknown_names()]
