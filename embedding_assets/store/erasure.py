"""What `gc` has erased of the excluded samples, as the stages see it.

A mark stands for something that can be excluded: it is an image's digest, or it names a key or the
texts of a sample that has no image. A table lists the marks for which it lacks arrays, and is stale
once one of them is no longer excluded.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import Sample


def key_mark(key: str) -> str:
    return f"key:{key.strip()}"


def is_image(mark: str) -> bool:
    return ":" not in mark


def content_marks(sample: Sample) -> list[str]:
    """Those that its exact copies share."""
    if sample.images:
        return [ref.digest for ref in sample.images.values() if ref.digest]
    return [f"texts:{digest_of(sorted(sample.texts.values()))}"] * any(sample.texts.values())


class Erased:
    """The marks that were erased and are still excluded. They are read when first needed."""

    def __init__(self, load: Callable[[], Collection[str]] = tuple) -> None:
        self._load = load

    @cached_property
    def _marks(self) -> Collection[str]:
        return self._load()

    def __contains__(self, mark: object) -> bool:
        return mark in self._marks

    def __bool__(self) -> bool:
        return bool(self._marks)

    def covers(self, marks: Iterable[str]) -> bool:
        return all(mark in self for mark in marks)

    def among(self, samples: Iterable[Sample]) -> dict[str, str]:
        """By key, a mark of each sample for which nothing may be stored."""
        return {
            sample.key: mark
            for sample in (samples if self else ())
            for mark in (key_mark(sample.key), *content_marks(sample))
            if mark in self
        }


NOTHING_ERASED = Erased()
