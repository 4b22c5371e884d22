"""The options of an entry under `chunks:`."""

from typing import ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from embedding_assets.core.options import Options, invalid


class Chunks(Options):
    """Adds a text field whose items are passages of another text field."""

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code moves the chunks' ends."""

    field: str | None = None
    """The text field to cut. By default it is the source's first."""
    tokenizer: str | None = None
    """The model whose tokens are counted. It needs a `tokenizer.json`. By default it is the model
    that encodes the chunks."""
    max_tokens: PositiveInt = 256
    """The most tokens in a chunk, including the special tokens and the encoder's prefix. A value
    above the encoder's own limit is refused."""
    overlap: NonNegativeInt = 0
    """The most tokens that a chunk repeats from the end of the one before it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 2 * self.overlap > self.max_tokens:
            raise invalid("must be at most half of `max_tokens`.", "overlap")
        return self
