"""Adds the fields under `clips:` to a shard's samples, while its manifest is built."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import ChunkedSample, ImageRef, Sample, Span
from embedding_assets.core.threads import in_order
from embedding_assets.media import MEDIA
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.shard import Shard
from embedding_assets.video import open_video

_Clips = list[Span] | str
"""A video's clips, or the reason why it cannot be cut."""


class Clipper:
    """Cuts the samples' videos into clips. It reads only videos that the last manifest lacked."""

    def __init__(self, spec: Spec) -> None:
        self._spec, rules = spec, MEDIA["video"].rules(spec.limits)
        self.fingerprints = {
            name: digest_of(own.code_version, own.settings("field"), spec.cut_from(name), rules)
            for name, own in spec.clips.items()
        }
        """A digest for each field of clips, which changes if its spans may."""

    def add(
        self,
        shard: Shard | None,
        samples: list[Sample],
        earlier: Sequence[Sample],
        earlier_fingerprints: dict[str, str],
        check: Callable[[], None],
    ) -> None:
        """Give each sample its clips. Without `shard`, no video is read."""
        samples[:] = clipped = list(map(ChunkedSample.of, samples))
        is_as_before = earlier_fingerprints.items() >= self.fingerprints.items()
        for name, fingerprint in self.fingerprints.items():
            field, known = self._spec.cut_from(name), dict[str, _Clips]()
            for old in earlier if earlier_fingerprints.get(name) == fingerprint else ():
                if old.status == "kept":
                    known[old.images[field].digest] = old.clips.get(name, [])
                elif is_as_before and old.reason.endswith(suffix := _failure_suffix(field)):
                    known[old.images[field].digest] = old.reason.removesuffix(suffix)
            refs = (sample.images[field] for sample in clipped if sample.status == "kept")
            new = {ref.digest: ref for ref in refs if ref.digest and ref.digest not in known}
            if shard is None:
                known |= {digest: [(0, 0)] for digest in new}
            else:
                cut = partial(self._cut, shard, name)
                with closing(in_order(cut, new.values(), shard.threads)) as results:
                    for digest, result in zip(new, results, strict=True):
                        known[digest] = result
                        check()
            for sample in clipped:
                found = known.get(sample.images[field].digest, [])
                if isinstance(found, str):
                    sample.reject("failed", found + _failure_suffix(field))
                sample.spans[name] = (
                    list(found) if isinstance(found, list) and sample.status == "kept" else []
                )

    def _cut(self, shard: Shard, name: str, ref: ImageRef) -> _Clips:
        try:
            video = open_video(shard.content_of(ref), self._spec.limits)
            return self._spec.clips[name].spans(video)
        except SampleError as error:
            return str(error)


def _failure_suffix(field: str) -> str:
    """Return the suffix for the reason of a video that cannot be cut.

    The next manifest recognises such a failure by this suffix.
    """
    return f" (while cutting `{field}` into clips)"
