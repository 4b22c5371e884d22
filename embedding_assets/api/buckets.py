"""A batch sampler that groups samples by the shape of their arrays."""

from collections.abc import Iterator

import numpy as np

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Array


class BucketSampler:
    """A DataLoader `batch_sampler` whose batches each hold samples of one shape.

    Each pass over the sampler is a new epoch, with a different shuffle.
    """

    def __init__(
        self,
        shapes: Array,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        seed: int,
        rank: int,
        world_size: int,
    ) -> None:
        """`shapes` has a row for each sample."""
        if batch_size < 1 or not 0 <= rank < world_size:
            raise PipelineError("Give a positive `batch_size`, and a `rank` below `world_size`.")
        buckets = np.unique(shapes, axis=0, return_inverse=True)[1].reshape(-1)
        ends = np.bincount(buckets).cumsum()
        self._members = np.split(np.argsort(buckets, kind="stable"), ends[:-1])
        # With an attribute `batch_size`, accelerate would take each short batch for the last one.
        self._size, self.drop_last = batch_size, drop_last
        self._shuffle, self._seed, self._epoch = shuffle, seed, 0
        self._rank, self._world_size = rank, world_size

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, for example when training resumes."""
        self._epoch = epoch

    def _starts(self, members: Array) -> range:
        return range(0, len(members) - self.drop_last * (self._size - 1), self._size)

    def __len__(self) -> int:
        """Return the number of batches. All ranks get the same number, so that none waits."""
        batches = sum(len(self._starts(members)) for members in self._members)
        return (batches + (not self.drop_last) * (self._world_size - 1)) // self._world_size

    def __iter__(self) -> Iterator[list[int]]:
        chance = np.random.default_rng([self._seed, self._epoch])
        self._epoch += 1
        batches = [
            members[start : start + self._size]
            for members in (chance.permutation(m) if self._shuffle else m for m in self._members)
            for start in self._starts(members)
        ]
        order = chance.permutation(len(batches)) if self._shuffle else np.arange(len(batches))
        for number in np.resize(order, (len(self), self._world_size))[:, self._rank]:
            yield batches[number].tolist()
