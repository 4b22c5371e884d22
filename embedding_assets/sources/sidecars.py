"""Decodes sidecars: the small text and JSON files beside an image, in a folder or in a tar."""

import io
from typing import Any

from embedding_assets.core.decoding import open_text
from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Limits
from embedding_assets.sources.captions import Captions
from embedding_assets.sources.tabular.structured import parse_json


class Sidecars:
    """Decodes sidecar files into captions and rows, and collects warnings about them.

    Callers pass `data=None` for a file of more than `largest` bytes, which they leave unread.
    """

    def __init__(self, limits: Limits, encoding: str | None) -> None:
        self.largest = 8 * limits.max_text_bytes
        self.captions = Captions()
        self._encoding = encoding
        self._guessed: list[str] = []

    def text(self, name: str, data: bytes | None) -> str:
        return self.captions.checked(self._decoded(name, data), name)

    def _decoded(self, name: str, data: bytes | None) -> str:
        if data is None:
            raise SampleError("text_too_long", f"{name} is far over limits.max_text_bytes")
        try:
            text, guessed = open_text(io.BytesIO(data), self._encoding, newline=None)
            self._guessed += [name] if guessed else []
            return text.read().removeprefix("\ufeff")
        except UnicodeError as error:
            raise SampleError("bad_text", f"{name}: {error}; set `source.encoding`") from None

    def row(self, name: str, data: bytes | None) -> dict[str, Any]:
        try:
            value = parse_json(self._decoded(name, data))
        except (ValueError, RecursionError) as error:
            raise SampleError("bad_json", f"{name}: {error}") from None
        return value if isinstance(value, dict) else {"json": value}

    def warnings(self) -> list[str]:
        return [
            f"{len(self._guessed)} text file(s), such as {name}, are not UTF-8 and were read as "
            "windows-1252. If that is wrong, set `source.encoding`."
            for name in self._guessed[:1]
        ] + self.captions.warnings()
