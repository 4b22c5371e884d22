"""The names by which options and readers refer to stored arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import core_schema


class ColumnName(NamedTuple):
    """The name of a stored column, written `encoder/field`."""

    encoder: str
    field: str

    def __str__(self) -> str:
        return f"{self.encoder}/{self.field}" if self.field else self.encoder


class ArrayRef(NamedTuple):
    """The name of one array in a stored column.

    `encoder/field` names the main array, and `encoder/field:array` names any other.
    """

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
        """Parse and serialize the reference as text, in pipeline files and digests of options."""
        as_text = core_schema.plain_serializer_function_ser_schema(str)
        return core_schema.no_info_after_validator_function(
            cls.parse, core_schema.str_schema(), serialization=as_text
        )


class Reference(NamedTuple):
    """An option that names a stored column, and the requirements that the column must meet."""

    option_path: tuple[str, ...]
    target: ArrayRef
    modality: str | None = None
    """The modality that the column's field must have, such as `text` or `image or video`."""
    needs: tuple[str, ...] = ()
    """Arrays that the column's items must have."""
    settings: Mapping[str, object] = {}
    """Options that the column's encoder must have, if its kind has those options."""
    remedy: str = ""
    """Another fix for the error message to suggest, besides giving the encoder `settings`."""

    def unmet_by(self, encoder: object) -> str:
        """Return the `settings` that the encoder lacks, written as in a pipeline file."""
        return ", ".join(
            f"`{name}: {str(value).lower()}`"
            for name, value in self.settings.items()
            if getattr(encoder, name, value) != value
        )
