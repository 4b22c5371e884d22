"""The base class and the validated types for the options of a pipeline file."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic_core import PydanticCustomError

from embedding_assets.core.digests import orders_that_matter
from embedding_assets.core.errors import unknown

T = TypeVar("T")

S3, HUB = "s3://", "hf://"
HUB_DATASET = r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?"
"""Matches a hub dataset's address. The groups are the repository and the revision."""


def invalid(message: str, *option_path: str | int) -> PydanticCustomError:
    """Return a validation error at `option_path`, relative to the options being validated."""
    return PydanticCustomError(
        "invalid", "{message}", {"message": message, "option_path": option_path}
    )


class Options(BaseModel):
    """Frozen options that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            valid = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in valid:
                    raise invalid(unknown("key", key, valid), str(key))
        return data

    def settings(self, *without: str) -> dict[str, Any]:
        """Return the options that differ from their defaults, for use in a digest.

        Leaving defaults out lets a release add an option without making any store stale. It also
        means that a default can never change.
        """
        return self.model_dump(
            mode="json", by_alias=True, exclude_defaults=True, exclude=set(without)
        )

    def orders(self) -> list[list[str]]:
        """Return the key order of each mapping option, which a digest of `settings` ignores."""
        return orders_that_matter(*(value for _, value in self if isinstance(value, dict)))


Kind = TypeVar("Kind", bound=Options)


def parse_kind(kinds: Mapping[str, type[Kind]], data: Any, default: str | None = None) -> Kind:
    """Validate `data` as the options of the kind that it names."""
    if not isinstance(data, Mapping):
        raise invalid(f"expected a mapping of options, not {data!r}.")
    kind = data.get("kind", default)
    if kind is None:
        raise invalid(f"`kind` is required. Valid choices: {', '.join(kinds)}.")
    if not isinstance(kind, str) or kind not in kinds:
        own = "A kind of your own is `my_package.module:Class`."
        raise invalid(f"{unknown('kind', kind, kinds)} {own}", "kind")
    return kinds[kind].model_validate({**data, "kind": kind})


def _name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", value):
        raise invalid(f"{value!r} cannot be a name. Use letters, digits, `_` and `-`.")
    return value


def checked_path(value: str) -> str:
    if re.search(r"[\x00-\x1f\x85\xa0\u2028\u2029]", value):
        raise invalid(
            f"{value!r} holds a control character. Inside double quotes a backslash starts an "
            "escape: use single quotes or forward slashes."
        )
    if "://" in value:
        raise invalid(f"{value!r} is an address. Give a path on a local or mounted disk.")
    if not value:
        raise invalid("a path cannot be empty.")
    return posixpath.normpath(value.replace("\\", "/"))


def resolved(key: str) -> str:
    """Resolve `.` and `..` in a bucket's key. Unlike in a path, `//` is not the same as `/`."""
    return posixpath.normpath(re.sub(r"/(?=/)", "/\0", key)).replace("\0", "")


def _checked_key(key: str) -> str:
    checked_path(key)
    return resolved(key.replace("\\", "/").rstrip("/"))


def _location(value: str) -> str:
    scheme, separator, rest = value.partition("://")
    if not separator:
        return checked_path(value)
    if f"{scheme}://" != S3:
        raise invalid(f"{scheme}:// cannot be used here. Give a path, or an {S3} address.")
    if not re.match(r"[A-Za-z0-9][\w.-]+(/|$)", rest):
        raise invalid(
            f"write {S3}bucket/path. Credentials and the endpoint come from AWS_ variables."
        )
    return S3 + _checked_key(rest)


def checked_source(value: str) -> str:
    scheme, separator, rest = value.partition("://")
    if not separator or f"{scheme}://" == S3:
        return _location(value)
    if scheme not in ("gs", "az", "hf"):
        raise invalid(
            f"{scheme}:// cannot be read. Give a path, or an {S3}, gs://, az:// or hf:// address."
        )
    usual = rf"{HUB_DATASET}(/|$)" if scheme == "hf" else r"\w+://[A-Za-z0-9][\w.-]+(/|$)"
    if not re.match(usual, value):
        example = "datasets/owner/name" if scheme == "hf" else "bucket/path"
        raise invalid(f"write {scheme}://{example}.")
    return f"{scheme}://{_checked_key(rest)}"


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


Name = Annotated[str, AfterValidator(_name)]
PathText = Annotated[str, AfterValidator(checked_path)]
"""A path as the file gives it, with forward slashes. `locate` makes it absolute."""
LocationText = Annotated[str, AfterValidator(_location)]
"""A `PathText`, or an address in object storage."""
SourceText = Annotated[str, AfterValidator(checked_source)]
"""A `LocationText`, or an address that can only be read."""
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_listed), Field(min_length=1)]


def locate(base: Path, path: str) -> Path:
    """Resolve `path` against `base`, the folder of the pipeline file."""
    return Path(posixpath.normpath((base / Path(path).expanduser()).as_posix()))


class Limits(Options):
    """Sets the largest inputs, and the shares of lost samples that signal trouble.

    A sample past a size limit fails without being decoded.
    """

    max_image_pixels: PositiveInt = 256_000_000
    """An image with more pixels fails as `image_too_large`."""
    max_video_pixels: PositiveInt = 40_000_000
    """A video with more pixels in a frame fails as `video_too_large`."""
    max_video_seconds: PositiveFloat = 14_400
    """A longer video fails as `video_too_long`."""
    max_text_bytes: PositiveInt = 1_000_000
    """A longer text fails as `text_too_long`. For a `documents` source, the default is
    50,000,000."""
    max_file_bytes: PositiveInt = 1_000_000_000
    """A larger file or tar member fails as `file_too_large`. A JSON table that is larger when
    unpacked is refused."""
    max_failed_share: float = Field(0.1, ge=0, le=1)
    """A run warns if more than this share of the samples fail."""
    max_lost_share: float = Field(0.5, ge=0, le=1)
    """A run stops before it changes anything if more than this share of the good samples, and at
    least 20, have gone or lost their text. A renamed file does not count. Set it to 1 to allow any
    loss."""
