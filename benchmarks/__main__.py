"""The CPU benchmarks: `python -m benchmarks [CASE ...]`. Run them on an idle machine."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import documents, encoders, generation, processes, published, reruns, stream, videos
from benchmarks.harness import HEADER

CASES = {
    case.__name__: case
    for case in (
        stream.busy,
        stream.devices,
        stream.free,
        stream.short_texts,
        stream.first_batch,
        processes.gil,
        processes.workers,
        processes.cpu_model,
        published.download,
        published.parquet,
        published.shuffled_parquet,
        encoders.images,
        encoders.tokens,
        encoders.decoder,
        encoders.pooled,
        encoders.captions,
        encoders.preprocessing,
        documents.documents,
        videos.videos,
        generation.generate,
        reruns.unchanged,
        reruns.changed,
        reruns.edit,
        reruns.memory,
        reruns.startup,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
chosen = parser.parse_args().cases or list(CASES)
if unknown := set(chosen) - set(CASES):
    parser.error(f"unknown case {min(unknown)!r}. Valid choices: {', '.join(CASES)}.")
print(HEADER)
for name in chosen:
    with tempfile.TemporaryDirectory() as scratch:
        for row in CASES[name](Path(scratch)):
            print(row, flush=True)
