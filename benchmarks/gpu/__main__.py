"""The GPU benchmark and correctness checks: `python -m benchmarks.gpu`.

It needs neither Dagster nor a network. Weights are random, but for `--dino-small`.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks import baselines, data
from benchmarks.gpu import DEVICE, generative, images, texts
from benchmarks.harness import HEADER

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--tiny", action="store_true", help="tiny models and data; the figures mean nothing"
)
parser.add_argument("--images", type=int, default=3000)
parser.add_argument("--dino-small", type=Path, help="a folder with the real DINOv2-small")
options = parser.parse_args()
tiny = options.tiny
if DEVICE == "cpu" and not tiny:
    parser.error("torch sees no GPU. On a CPU, pass --tiny.")
hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
print(f"{hardware}, {baselines.CORES} cores, random weights{', tiny' * tiny}\n\n{HEADER}")
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    paths, source = data.captioned_photos(
        folder, 6 if tiny else options.images, 96 if tiny else None
    )
    few = data.captioned_photos(folder / "few", 6 if tiny else 64, 96 if tiny else None)[1]
    real = options.dino_small and (str(options.dino_small.absolute()), few, "real DINOv2-small")
    for rows in (
        images.large_model(folder, source, paths, tiny),
        images.small_model(folder, source, paths, tiny),
        images.stream(folder, 6 if tiny else 12 * options.images, tiny),
        images.several_gpus(folder),
        texts.pooled(folder / "pooled", tiny),
        texts.decoder(folder, tiny),
        generative.latents(folder / "latents", tiny),
        generative.captions(folder / "captions", tiny),
        images.precision(folder, *(real or (str(folder / "dino"), few, "random weights"))),
    ):
        for row in rows:
            print(row, flush=True)
    if DEVICE == "cuda" and not tiny:
        images.out_of_memory(folder, source)
