"""Keeps exact copies from straddling hashed splits. A pipeline with such splits always has it."""

from collections.abc import Iterable

from embedding_assets.core.splits import Splits
from embedding_assets.filters.base import DatasetFilter, Decider
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample

_COPIES = Duplicates(kind="duplicates")


class CopiesAcrossSplits(DatasetFilter):
    """Of the samples with one content, those in the smallest split stay."""

    splits: Splits

    def fit(self, samples: Iterable[KeptSample]) -> Decider:
        shares = self.splits.shares
        smallest_first = [name for name, _ in sorted(shares, key=lambda entry: -entry[1])][::-1]
        members: dict[str, tuple[int, str]] = {}
        best: dict[str, tuple[int, str]] = {}
        for kept in samples:
            rank = smallest_first.index(self.splits.of_sample(kept.sample))
            members[kept.key] = rank, (content := _COPIES.content(kept))
            best[content] = min(best.get(content, (rank, kept.key)), (rank, kept.key))

        def decide(decision: Decision) -> None:
            rank, content = members[decision.key]
            if (first := best[content])[0] != rank:
                reason = f"copy of {first[1]}, which is in {smallest_first[first[0]]}"
                decision.reject("filtered", f"{self.label}: {reason}")

        return decide
