"""Templates of paths and prompts: `img/{id}.jpg`, and `{hash[0:3]}` for a slice of a value."""

import re
from collections.abc import Mapping
from functools import cache

from pydantic import AfterValidator

_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}\[\]]+)(?:\[(-?\d*):(-?\d*)\])?\}|[{}]")


class BlankValueError(LookupError):
    """A template needs a source column that is blank in this row. The argument is its name."""


class Template:
    """A parsed template. `{{` and `}}` stand for braces."""

    def __init__(self, text: str) -> None:
        self._parts: list[tuple[str, str, slice]] = []
        literal, end = "", 0
        for token in _TOKEN.finditer(text):
            literal += text[end : token.start()]
            end = token.end()
            if token[0] in ("{{", "}}"):
                literal += token[0][0]
            elif token[1] is None or "-" in (token[2], token[3]):
                raise ValueError(
                    f"{text!r} is not a template. Write {{column}} or {{column[0:3]}}, and double "
                    "a brace that is part of the name."
                )
            else:
                start, stop = (int(bound) if bound else None for bound in (token[2], token[3]))
                self._parts.append((literal, token[1].strip(), slice(start, stop)))
                literal = ""
        self._tail = literal + text[end:]
        self.columns = tuple(dict.fromkeys(column for _, column, _ in self._parts))

    @property
    def is_one_column(self) -> bool:
        return not self._tail and self._parts == [("", *self.columns[:1], slice(None, None))]

    def fill(self, row: Mapping[str, object], blank: str | None = None) -> str:
        """Fill the template from a source row.

        A blank value is replaced by `blank`. Without `blank`, it raises `BlankValueError`.
        """
        path = ""
        for literal, column, part in self._parts:
            value = row.get(column)
            if value is None or value == "" or value != value:
                value = blank
            if value is None:
                raise BlankValueError(column)
            path += literal + str(value)[part]
        return path + self._tail


@cache
def template(text: str) -> Template:
    return Template(text)


def _checked(text: str) -> str:
    if not template(text).columns:
        raise ValueError(
            f"{text!r} names no column, so every sample would get the same path. Put the "
            f"column in braces and the whole in quotes: '{{{text}}}'."
        )
    return text


names_a_column = AfterValidator(_checked)
