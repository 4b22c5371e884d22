"""The names by which options and readers refer to stored arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import core_schema


class ColumnName(NamedTuple):
    encoder: str
    field: str

    def __str__(self) -> str:
        return f"{self.encoder}/{self.field}" if self.field else self.encoder


class ArrayRef(NamedTuple):
    """`encoder/field`, or `encoder/field:array` for another array than the main one."""

    column: ColumnName
    array: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ArrayRef":
        column, _, array = text.partition(":")
        encoder, _, field = column.partition("/")
        return cls(ColumnName(encoder, field), array or None)

    def __str__(self) -> str:
        return f"{self.column}:{self.array}" if self.array else str(self.column)

    @property
    def field(self) -> str:
        return self.column.field

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """In a pipeline file, and in a digest of options, it is text."""
        as_text = core_schema.plain_serializer_function_ser_schema(str)
        return core_schema.no_info_after_validator_function(
            cls.parse, core_schema.str_schema(), serialization=as_text
        )


class Reference(NamedTuple):
    """An option that names a column, and what that column must be."""

    option_path: tuple[str, ...]
    target: ArrayRef
    modality: str | None = None
    """Such as `text`, or `image or video`."""
    needs: tuple[str, ...] = ()
    """Arrays that the column's items must have."""
    settings: Mapping[str, object] = {}
    """Options that its encoder must have, if it is of a kind that has them."""
    remedy: str = ""
    """Another way out than giving the encoder those."""

    def unmet_by(self, encoder: object) -> str:
        """The `settings` that it lacks, as a pipeline file would give them."""
        return ", ".join(
            f"`{name}: {str(value).lower()}`"
            for name, value in self.settings.items()
            if getattr(encoder, name, value) != value
        )
