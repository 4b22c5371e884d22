"""Recall and time of the near-duplicate search: `python -m benchmarks.duplicates`.

One row in 50 gets a partner at a random place, with a cosine at most 0.005 above the threshold:
the hardest pairs that must still be found. Reading the vectors from a store is not timed.
"""

import argparse
import time

import numpy as np

from embedding_assets.filters.near_copies import find_originals

_CHUNK = 50_000


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def isotropic(count, width, random):
    """No direction is likelier than another, so an index has no structure to use."""
    for start in range(0, count, _CHUNK):
        yield unit(random.standard_normal((min(_CHUNK, count - start), width), np.float32))


def clustered(count, width, random):
    """Like embeddings: a shared mean, a decaying spectrum, and 2,000 topics of very unequal size.

    Cosines are about 0.25 between topics and 0.7 within one. The largest holds 4% of the rows.
    """
    spectrum = np.arange(1, width + 1, dtype=np.float32) ** -0.35
    rotation = np.linalg.qr(random.standard_normal((width, width)))[0].astype(np.float32)

    def directions(rows):
        return unit(random.standard_normal((rows, width), np.float32) * spectrum)

    topics = 0.25**0.5 * directions(1) + 0.45**0.5 * directions(2000)
    shares = np.arange(1, len(topics) + 1) ** -0.75
    for start in range(0, count, _CHUNK):
        rows = min(_CHUNK, count - start)
        centres = topics[random.choice(len(topics), rows, p=shares / shares.sum())]
        yield unit(centres + 0.3**0.5 * directions(rows)) @ rotation


def planted(make, count, width, threshold):
    """The vectors, and the rows of each pair as (pairs, 2)."""
    random = np.random.default_rng(0)
    vectors = np.concatenate(list(make(count, width, random)))
    pairs = random.permutation(count)[: count // 50 * 2].reshape(-1, 2)
    first, other = vectors[pairs[:, 0]], vectors[pairs[:, 1]]
    across = unit(other - first * np.sum(first * other, axis=1, keepdims=True))
    cosines = threshold + random.uniform(0.0001, 0.005, (len(pairs), 1))
    vectors[pairs[:, 1]] = cosines * first + np.sqrt(1 - cosines**2) * across
    return vectors, pairs


def recall(originals, pairs):
    """The share of pairs that did not survive whole."""
    return float(np.mean((originals[pairs] >= 0).any(axis=1)))


def main():
    makers = {make.__name__: make for make in (isotropic, clustered)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--data", nargs="+", choices=makers, default=list(makers))
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--threshold", type=float, default=0.95)
    options = parser.parse_args()
    print("| data | vectors | pairs | recall | seconds | CPU seconds | growth |")
    print("|-|-:|-:|-:|-:|-:|-:|")
    for name in options.data:
        times = []
        for count in options.sizes:
            vectors, pairs = planted(makers[name], count, options.width, options.threshold)
            wall, cpu = time.perf_counter(), time.process_time()
            originals, _ = find_originals(vectors, options.threshold)
            times.append(time.perf_counter() - wall)
            print(
                f"| {name} | {count:,} | {len(pairs):,} | {recall(originals, pairs):.1%} | "
                f"{times[-1]:.1f} | {time.process_time() - cpu:.1f} | {times[-1] / times[0]:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
