"""Matches file names across case, Unicode form and URL escapes, and defines the `ignore` option."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Annotated
from urllib.parse import unquote

from pathspec import GitIgnoreSpec
from pydantic import AfterValidator

from embedding_assets.core.options import OneOrMore, Options


def composed(name: str) -> str:
    """Normalise a name to NFC. macOS writes `é` as two characters, and most other systems as
    one."""
    return unicodedata.normalize("NFC", name)


def folded(name: str, *, keep_case: bool = False) -> str:
    """Return a form that is equal for all spellings of a name, whatever their letter case, Unicode
    form, URL escapes and slashes."""
    name = unquote(name, errors="surrogateescape").replace("\\", "/")
    return composed(name if keep_case else name.lower())


class Names:
    """A set of existing names, such as a folder's files, that can be searched in any spelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for name in self._names:
            spellings[folded(name)].append(name)
        return spellings

    @cached_property
    def _stems(self) -> dict[str, list[str]]:
        stems = defaultdict(list)
        for name in self._names:
            stems[composed(name.rpartition(".")[0])].append(name)
        return stems

    def with_stem(self, stem: str) -> list[str]:
        return self._stems.get(composed(stem), [])

    def find(self, name: str) -> str | None:
        """Return the existing name that `name` means, or None if there is none or several."""
        if name in self._names:
            return name
        found = self._spellings.get(folded(name), [])
        found = [other for other in found if composed(other) == composed(name)] or found
        return found[0] if len(found) == 1 else None


@cache
def _matcher(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    lines = (folded(pattern).replace("#", "\\#") for pattern in patterns)  # None is a comment.
    return GitIgnoreSpec.from_lines(line[1:] if line.startswith("./") else line for line in lines)


def _checked(patterns: tuple[str, ...]) -> tuple[str, ...]:
    _matcher(patterns)
    return patterns


class Ignoring(Options):
    """The option `ignore`, for every source that lists files."""

    ignore: Annotated[OneOrMore[str], AfterValidator(_checked)] | None = None
    """Files and tar members to leave out, as the patterns of a `.gitignore`, in any letter case.
    They do not apply to the images that a table names."""

    def ignores(self, path: str) -> bool:
        return self.ignore is not None and _matcher(self.ignore).match_file(folded(path))
