"""The small text and JSON files that lie beside an image, in a folder or in a tar."""

from typing import Any

from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Limits
from embedding_assets.sources.encodings import decode_text
from embedding_assets.sources.tabular.structured import parse_json

CAPTION_COLUMNS = ("caption", "text", "prompt", "captions", "description")
"""Where metadata usually has the caption, likeliest first."""


class Sidecars:
    """Decodes them. `data` is None for a file larger than `largest`, which is left unread."""

    def __init__(self, limits: Limits) -> None:
        self.largest = 8 * limits.max_text_bytes
        self._guessed: dict[str, list[str]] = {}

    def text(self, name: str, data: bytes | None) -> str:
        if data is None:
            raise SampleError("text_too_long", f"{name} is far over limits.max_text_bytes")
        text, encoding = decode_text(data)
        if encoding.guessed:
            self._guessed.setdefault(encoding.name, []).append(name)
        return text

    def row(self, name: str, data: bytes | None) -> dict[str, Any]:
        try:
            value = parse_json(self.text(name, data))
        except (ValueError, RecursionError) as error:
            raise SampleError("bad_json", f"{name}: {error}") from None
        return value if isinstance(value, dict) else {"json": value}

    def warnings(self) -> list[str]:
        return [
            f"{len(names)} text file(s), such as {names[0]}, are not UTF-8 and were read as "
            f"{encoding}. If that is wrong, save them as UTF-8."
            for encoding, names in self._guessed.items()
        ]
