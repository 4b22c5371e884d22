"""The `caption_files` export: a text file beside each image. The user's own are never touched."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, ClassVar

from pydantic import field_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import invalid
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.exports.base import Existing, Export, Output, Scope, checked_path_length
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.store.caption_files import (
    WrittenCaptions,
    content_of,
    images_described,
    mark_of,
)
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import KeptSample


class CaptionFiles(Export):
    """Writes a text file beside each kept image.

    It never overwrites a caption that you wrote or edited.
    """

    summary = "A caption file beside each kept image, unless the user has one there."
    file_format = "text"

    existing: ClassVar[str] = "refuse"  # type: ignore[misc]

    text: str
    """The text field to write."""
    extension: str = "txt"
    """The extension of the files."""

    @field_validator("extension")
    @classmethod
    def _check_extension(cls, extension: str) -> str:
        bare = extension.removeprefix(".")
        if not re.fullmatch(r"\w+", bare) or bare.lower() in (*EXTENSIONS, "json"):
            raise invalid(f"{extension!r} cannot end a caption file. Use `txt` or `caption`.")
        return bare

    @property
    def identity(self) -> tuple[object, ...]:
        return self.kind, self.extension

    def claim(self, sample: Sample) -> str | None:
        if (image := _image(sample)).member:
            raise PipelineError(
                "caption_files writes beside each image, so it needs images that are files of "
                "their own. Use a folder or table source, or a `webdataset` export."
            )
        stem = posixpath.splitext(posixpath.normpath(image.path))[0]
        return None if image.problem else checked_path_length(f"{stem}.{self.extension}")

    def outputs(self, scope: Scope) -> Iterator[Output]:
        # As the ledgers were before this run changed them, so that moved files are still known.
        written = scope.memo.setdefault("written", WrittenCaptions(scope.dataset.store))
        outputs = {output.path: output for output in self._of_kept(scope, written)}
        yield from outputs.values()
        for sample in scope.dataset.shard(scope.shard).samples.values() if written else ():
            path = None
            with suppress(SampleError):  # No file can have such a name.
                path = None if _image(sample).member else self.claim(sample)
            if path is None or path in outputs or path in scope.ledger:
                continue
            found, image = content_of(scope.folder / path), _image(sample).digest
            if found and not written.lists(path) and written.has(path, found, partial(str, image)):
                # It moved with its image, which is no longer kept.
                yield Output(path, "", partial(_write, b""), 0, parts=[mark_of(found, image)])

    def _of_kept(self, scope: Scope, written: WrittenCaptions) -> Iterator[Output]:
        for kept in scope.kept():
            if not (lines := [" ".join(text.splitlines()) for text in kept.captions(self.text)]):
                continue
            path, data = str(self.claim(kept.sample)), "\n".join(lines).encode()
            image, entry = _image(kept.sample).digest, scope.ledger.get(path)
            # A copy of the source's text is ours only at this path: the user may have its twin.
            is_generated = _is_generated(kept, self.text)
            mark = mark_of(data, image if is_generated else "none")
            found = content_of(scope.folder / path)
            is_ours = found is not None and (
                bool(entry and images_described(entry, found))
                or written.has(path, found, partial(str, image))
                or (found == data and is_generated)  # A lost ledger.
            )
            if found is not None and not is_ours and _says(found, lines[0]):
                continue
            yield Output(
                path,
                digest_of(self.code_version, mark),
                partial(_write, data),
                parts=[mark],
                may_replace=partial(_holds, found if is_ours else None),
            )

    def clashes(self, existing: Existing, output: Output) -> bool:
        return False

    def may_remove(self, existing: Existing) -> bool:
        content = content_of(existing.path)
        return bool(existing.entry and content and images_described(existing.entry, content))


def _image(sample: Sample) -> ImageRef:
    return next(iter(sample.images.values()))


def _is_generated(kept: KeptSample, name: str) -> bool:
    """Whether the field has a generated text that the source does not have too."""
    fields, texts = kept.shard.fields, kept.sample.texts
    own = {" ".join(text.split()) for n in texts if not fields[n].column for text in texts[n]}
    return bool(fields[name].column) and " ".join(texts[name][0].split()) not in own


def _says(content: bytes, text: str) -> bool:
    """Whether a user's file contains the text, in any encoding that a source reads by default."""
    words = " ".join(text.split())
    decoded = (content.decode(name, "replace") for name in ("utf-8", "utf-16", "cp1252"))
    return any(words in " ".join(held.split()) for held in decoded)


def _holds(ours: bytes | None, file: Location) -> bool:
    return not file.exists() or (ours is not None and content_of(file) == ours)


def _write(data: bytes, file: BinaryIO, _: Existing | None) -> None:
    file.write(data)
