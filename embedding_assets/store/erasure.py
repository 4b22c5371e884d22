"""Tells the stages which excluded samples `gc` has erased.

A mark identifies something that can be excluded. It is an image's digest, or it names a key, the
original of a shrunk image, or the texts of a sample that has no image. A table lists the marks for
which it lacks arrays, and is stale once one of those marks is no longer excluded.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import ImageRef, Sample


def key_mark(key: str) -> str:
    return f"key:{key.strip()}"


def is_image(mark: str) -> bool:
    return ":" not in mark


_STUB = "erased: "


def erased_mark(sample: Sample) -> str:
    """Return the mark for which `stub_of` replaced the sample, or nothing."""
    return sample.reason.removeprefix(_STUB) if sample.reason.startswith(_STUB) else ""


def stub_of(sample: Sample, mark: str) -> Sample:
    """Return what the store keeps of an erased sample: its key, and where its images are.

    With those, a run still knows the sample's copies, and sees when an image is replaced.
    """
    images = {
        name: ImageRef("") if ref.is_packed or ref.address else ref
        for name, ref in sample.images.items()
    }
    return Sample(
        sample.key, {name: [] for name in sample.texts}, images, "{}", "filtered", _STUB + mark
    )


def _kept_marks(sample: Sample) -> list[str]:
    mark = erased_mark(sample)
    return [mark] if mark and mark != key_mark(sample.key) else []


def content_marks(sample: Sample) -> list[str]:
    """Return the marks by which exact copies of the sample are recognized."""
    if refs := sample.images.values():
        originals = (f"original:{ref.original}" for ref in refs if ref.original)
        return [*(ref.digest for ref in refs if ref.digest), *originals, *_kept_marks(sample)]
    if any(sample.texts.values()):
        return [f"texts:{digest_of(sorted(sample.source_texts.values()))}"]
    return _kept_marks(sample)


def image_marks(ref: ImageRef) -> list[str]:
    """Return the marks that exclude an image, whether or not it or its copy is stored shrunk."""
    marks = ref.digest, ref.original, f"original:{ref.original or ref.digest}"
    return list(filter(None, marks)) if ref.digest else []


def matching_marks(sample: Sample) -> list[str]:
    """Return the marks that, if excluded, make this sample an exact copy of an excluded one."""
    if refs := sample.images.values():
        return [*(mark for ref in refs for mark in image_marks(ref)), *_kept_marks(sample)]
    return content_marks(sample)


class Erased:
    """The set of marks that were erased and are still excluded. It is loaded on first use."""

    def __init__(self, load: Callable[[], Collection[str]] = tuple) -> None:
        self._load = load

    @cached_property
    def _marks(self) -> Collection[str]:
        return self._load()

    def forget(self) -> None:
        """Read the marks again when they are next needed."""
        vars(self).pop("_marks", None)

    def __contains__(self, mark: object) -> bool:
        return mark in self._marks

    def __iter__(self) -> Iterator[str]:
        return iter(self._marks)

    def __bool__(self) -> bool:
        return bool(self._marks)

    def covers(self, marks: Iterable[str]) -> bool:
        return all(mark in self for mark in marks)

    def mark_of(self, ref: ImageRef) -> str:
        """Return the erased mark that forbids storing an image's bytes, or empty if none does."""
        return next((mark for mark in image_marks(ref) if mark in self), "") if self else ""

    def among(self, samples: Iterable[Sample]) -> dict[str, str]:
        """Return the key and one mark of each sample for which nothing may be stored."""
        return {
            sample.key: mark
            for sample in (samples if self else ())
            for mark in (key_mark(sample.key), *matching_marks(sample))
            if mark in self
        }


NOTHING_ERASED = Erased()
