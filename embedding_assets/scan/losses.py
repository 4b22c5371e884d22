"""Describes failed samples, and stops a scan that loses most of the good samples at once.

Such a loss is more often a mistake than intended.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from embedding_assets.core.errors import EmbeddingAssetsError, reason_code
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Sample
from embedding_assets.store import tables
from embedding_assets.store.samples import ListingFacts, samples_if_any
from embedding_assets.store.store import Store, shard_name

_FEWEST_LOST = 20


def failure_of_sample(sample: Sample) -> str:
    """Return why a sample cannot be used, if the scan can tell. Being gated is not a failure."""
    if sample.status == "failed":
        return sample.reason
    problems = (ref.problem for ref in sample.images.values() if ref.problem)
    return next(problems, "") if sample.status == "kept" else ""


def describe_failures(samples: Iterable[Sample]) -> list[str]:
    """Return a line for each reason why samples will fail, as far as the scan can tell."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for sample in samples:
        if trouble := failure_of_sample(sample):
            counts[reason_code(trouble)] += 1
            first.setdefault(reason_code(trouble), f"{sample.key!r}: {trouble}")
    return [f"{n:,} sample(s) will fail, such as {first[code]}" for code, n in counts.most_common()]


def _loss(before: Sample, now: Sample) -> str:
    if trouble := failure_of_sample(now):
        return trouble
    lost_all = any(before.texts.values()) and not any(now.texts.values())
    blank = (f for f, texts in now.texts.items() if not texts and (lost_all or before.texts.get(f)))
    return next((f"no_text: the field {field!r} is empty" for field in blank), "")


def refuse_large_loss(
    store: Store,
    limits: Limits,
    unusable: int,
    blank_texts: int,
    suspect_shards: Collection[int],
    is_gone: Callable[[str], bool],
    samples_now: Callable[[str], Iterable[Sample]],
) -> None:
    """Raise if more good samples are lost than `limits.max_lost_share` allows.

    `unusable` and `blank_texts` are counts from the new scan. The listings are compared only if
    those counts are high enough for such a loss.
    """
    headers = (tables.read_header(store.listing(shard), ListingFacts) for shard in store.shards())
    earlier = [header.facts for header in headers if header]
    good, newly_blank = sum(f.good for f in earlier), blank_texts - sum(f.blank for f in earlier)
    allowed = max(_FEWEST_LOST - 1, good * limits.max_lost_share)
    if unusable + max(newly_blank, 0) <= allowed:
        return
    causes: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for number in sorted(suspect_shards):
        present = {sample.key: sample for sample in samples_now(shard_name(number))}
        for before in samples_if_any(store.listing(shard_name(number))):
            now = present.get(before.key)
            cause = _loss(before, now) if now else "no longer listed" * is_gone(before.key)
            if cause and not failure_of_sample(before):
                causes[reason_code(cause)] += 1
                examples.setdefault(reason_code(cause), f"{before.key!r} ({cause})")
    if causes.total() > allowed:
        raise EmbeddingAssetsError(
            f"{causes.total()} of the {good} samples that were good are gone, such as "
            f"{examples[causes.most_common(1)[0][0]]}. Nothing was changed. Check that the disk is "
            "mounted and that `source:` is right. If the loss is meant, set "
            "`limits: {max_lost_share: 1}`."
        )
