"""The export `csv`: one CSV file that lists the kept samples for a trainer."""

import csv
import io
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

from pydantic import Field, PrivateAttr, model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import unknown
from embedding_assets.core.options import LocationText, Options, invalid, locate
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.exports.base import Existing, Export, Output, Scope
from embedding_assets.exports.per_sample import PerSampleExport
from embedding_assets.store.reader import KeptSample


class ListedValue(Options):
    """Says what one entry of a CSV row holds. Set one of these options."""

    text: str | None = None
    """A text field, whose first surviving text is written."""
    source: str | None = None
    """A source column, or `key`."""
    file_of: str | None = None
    """An export with a file for each sample. The full path of that file is written."""
    length_of: ArrayRef | None = None
    """An encoder's output, whose number of rows is written, such as a video's number of frames."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.settings()) != 1:
            raise invalid("set one of `text`, `source`, `file_of` and `length_of`.")
        return self


class CsvExport(Export):
    """Writes one CSV file with a row for each kept sample."""

    summary = "One CSV file with a row for each kept sample."
    file_format = "text"

    path: LocationText
    """The file to write."""
    columns: dict[str, ListedValue] = Field(min_length=1)
    """For each name in the file's header, what is written under it."""

    _others: dict[str, tuple[PerSampleExport, str]] = PrivateAttr(default_factory=dict)
    """The pipeline's exports that have a file for each sample, each with its full folder."""

    def bind(self, base: Path, exports: Mapping[str, Export]) -> None:
        """Record the pipeline's per-sample exports, so that `file_of` can give their paths."""
        self._others = {
            name: (
                other,
                other.folder if "://" in other.folder else str(locate(base, other.folder)),
            )
            for name, other in exports.items()
            if isinstance(other, PerSampleExport)
        }

    def check(self, name: str, texts: Sequence[str]) -> None:
        for column, value in self.columns.items():
            where = "exports", name, "columns", column
            if value.text is not None and value.text not in texts:
                raise invalid(unknown("text field", value.text, texts), *where)
            if value.file_of is not None:
                if value.file_of not in self._others:
                    raise invalid(unknown("export of files", value.file_of, self._others), *where)
                if self._others[value.file_of][0].split not in (None, self.split):
                    raise invalid("that export has one split. Give this one the same.", *where)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path) or "."

    @property
    def identity(self) -> tuple[object, ...]:
        return self.kind, self.path

    @property
    def spans_shards(self) -> bool:
        return True

    @property
    def source_columns(self) -> tuple[str, ...]:
        return tuple(v.source for v in self.columns.values() if v.source and v.source != "key")

    def references(self) -> list[Reference]:
        values = self.columns.items()
        return [Reference(("columns", name), v.length_of) for name, v in values if v.length_of]

    def outside_inputs(self) -> list[object]:
        named = (self._others[v.file_of] for v in self.columns.values() if v.file_of)
        return [(other.path, other.blank, folder) for other, folder in named]

    def outputs(self, scope: Scope) -> Iterator[Output]:
        count, digest = 0, ""
        for kept in scope.all_kept():
            values = (self._cell(kept, value, exact=False) for value in self.columns.values())
            count, digest = count + 1, digest_of(digest, *values)
        content = self.content(list(self.columns), digest)
        yield Output(posixpath.basename(self.path), content, partial(self._write, scope), count)

    def _cell(self, kept: KeptSample, value: ListedValue, *, exact: bool) -> object:
        """Return one cell's value. Unless `exact`, checksums replace a length to avoid a read."""
        if value.length_of:
            return len(kept.array(value.length_of)) if exact else kept.checksums(value.length_of)
        if value.file_of:
            other, folder = self._others[value.file_of]
            return f"{folder}/{other.claim(kept.sample)}"
        if value.text:
            return "".join(kept.captions(value.text)[:1])
        return {"key": kept.key, **kept.sample.row}.get(str(value.source))

    def _write(self, scope: Scope, file: BinaryIO, _: Existing | None) -> None:
        def write_row(cells: Iterable[object]) -> None:
            csv.writer(line := io.StringIO()).writerow(cells)
            file.write(line.getvalue().encode())

        write_row(self.columns)
        for kept in scope.all_kept():
            write_row(self._cell(kept, value, exact=True) for value in self.columns.values())
