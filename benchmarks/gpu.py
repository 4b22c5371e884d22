"""The GPU benchmark and correctness checks: `python -m benchmarks.gpu`.

It needs neither Dagster nor a network. Weights are random, but for `--dino-small`.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks import architectures, baselines, data
from benchmarks.encoders import best_batch, tars_of
from benchmarks.harness import HEADER, Ours, Row, alternate, faster, require_close, timed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float32
"""What `precision: auto` gives, on a GPU that has bfloat16."""
TOLERANCE = 5e-2 if DEVICE == "cuda" else 1e-4


def _against_a_loop(
    folder: Path, name: str, source: dict, paths: list[Path], forward, **others
) -> dict[str, float]:
    ours = Ours(
        folder,
        source=source,
        image_embeddings={"model": {"model": name}},
        exports=tars_of("model/image"),
    )
    processor, theirs = baselines.image_processor(name), []

    def loop() -> None:
        vectors = baselines.image_vectors(paths, processor, forward, DEVICE)
        theirs[:] = baselines.write_tar(folder / "loop.tar", zip(paths, vectors, strict=True))

    return alternate(
        {"ours": ours.first_run, "loop": partial(timed, loop), **others},
        lambda: require_close(ours.arrays("model/image"), theirs, TOLERANCE),
    )


def large_model(folder: Path, source: dict, paths: list[Path], tiny: bool) -> Iterator[Row]:
    side = 56 if tiny else 336
    name = architectures.dino(folder / "dino", side, tiny=tiny)
    full, half = (baselines.load(name, dtype, DEVICE) for dtype in (torch.float32, HALF))
    pixels = torch.randn(len(paths), 3, side, side, dtype=HALF, device=DEVICE)
    batch = best_batch(half, pixels, (2, 4) if tiny else (32, 64, 128, 256))
    bare = partial(timed, partial(baselines.bare_forward, half, pixels, batch))
    seconds = _against_a_loop(
        folder / "large", name, source, paths, lambda p: full(p).pooler_output, bare=bare
    )
    row = partial(
        faster, f"DINOv2-large at {side} px, files to tars", count=len(paths), ours=seconds["ours"]
    )
    yield row(f"the bare forward pass, batch {batch}", theirs=seconds["bare"], target=0.9)
    yield row("the float32 loop", theirs=seconds["loop"], target=6)


def small_model(folder: Path, source: dict, paths: list[Path], tiny: bool) -> Iterator[Row]:
    name = architectures.vit_b32(folder / "vit", tiny=tiny)
    model = baselines.load(name, HALF, DEVICE, "CLIPVisionModelWithProjection")
    seconds = _against_a_loop(
        folder / "small", name, source, paths, lambda p: model(p.to(HALF)).image_embeds
    )
    yield faster(
        "ViT-B/32, files to tars",
        "the half-precision loop",
        len(paths),
        seconds["ours"],
        seconds["loop"],
        1.5,
    )


def stream(folder: Path, count: int, tiny: bool) -> Iterator[Row]:
    """Many shards of tars, with the models that `large_model` and `small_model` saved."""
    tars = data.tars(folder / "tars", count, max(count // 12, 2), 96 if tiny else 500)
    ways = {"DINOv2-large": ("dino", False), "ViT-B/32": ("vit", False)}
    if DEVICE == "cuda" and find_spec("torchvision"):
        ways["ViT-B/32 with nvJPEG"] = "vit", True
    on_cpu = {}
    for number, (title, (model, nvjpeg)) in enumerate(ways.items()):
        ours = Ours(
            folder / f"stream{number}",
            source={"kind": "webdataset", "path": f"{tars}/*.tar"},
            image_embeddings={"model": {"model": str(folder / model)}},
            exports=tars_of("model/image"),
            preprocess={"cache_pixels": False},
            compute={"nvjpeg": nvjpeg},
        )
        seconds, vectors = ours.first_run(), ours.arrays("model/image")
        if len(vectors) != count:
            raise SystemExit("Samples went missing.")
        require_close(vectors, on_cpu.setdefault(model, vectors), 2 * TOLERANCE)
        figures = f"{count / seconds:,.0f}/s. {ours.share}"
        yield Row(
            f"Stream of tars, {title}",
            "share of the time busy",
            figures,
            ours.share.busy_share,
            0.95,
        )


def decoder(folder: Path, tiny: bool) -> Iterator[Row]:
    from transformers import AutoTokenizer

    name, texts, counts = (
        architectures.gemma(folder / "gemma", tiny=tiny),
        data.texts(8 if tiny else 2000, 40),
        [],
    )
    encoder = {"model": name, "output": "tokens", "max_length": 256, "layer": -2}
    ours = Ours(
        folder / "decoder",
        source=data.text_source(folder, texts),
        text_embeddings={"gemma": encoder},
    )
    tokenizer, model = AutoTokenizer.from_pretrained(name), baselines.load(name, HALF, DEVICE)

    def loop() -> None:
        counts[:] = baselines.padded_states(folder / "loop.h5", texts, tokenizer, model, 256, -2)

    seconds = alternate(
        {"ours": ours.first_run, "loop": partial(timed, loop)},
        lambda: require_close(
            ours.arrays("gemma/caption"), baselines.real_rows(folder / "loop.h5", counts), TOLERANCE
        ),
    )
    yield faster(
        "Gemma-2-2B states, about 40 tokens",
        "the padded loop",
        len(texts),
        seconds["ours"],
        seconds["loop"],
        5,
    )


def precision(folder: Path, name: str, source: dict, weights: str) -> Iterator[Row]:
    encoders = {kind: {"model": name, "precision": kind} for kind in ("bfloat16", "float32")}
    ours = Ours(folder / "precision", source=source, image_embeddings=encoders)
    ours.first_run()
    half, full = (torch.from_numpy(np.stack(ours.arrays(f"{kind}/image"))) for kind in encoders)
    worst = torch.cosine_similarity(half, full).min().item()
    yield Row(f"Least cosine in bfloat16, {weights}", "float32", f"{worst:.5f}", worst, 0.999)


def out_of_memory(folder: Path, source: dict) -> None:
    """With room for little more than the weights, a huge batch is halved, to the same values."""
    spec = {"source": source, "image_embeddings": {"model": {"model": str(folder / "dino")}}}
    cramped = Ours(folder / "cramped", compute={"batch_size": 1000}, **spec)
    cramped.graph().store.close()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (2 << 30)) / total)
    cramped.first_run()
    torch.cuda.set_per_process_memory_fraction(1.0)
    if not torch.cuda.memory_stats()["num_ooms"]:
        raise SystemExit("The device never ran out of memory, so halving was not checked.")
    require_close(
        cramped.arrays("model/image"),
        Ours(folder / "large", **spec).arrays("model/image"),
        TOLERANCE,
    )
    print("\nAfter running out of memory, the batch was halved and the values were the same.")


def main() -> None:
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
            large_model(folder, source, paths, tiny),
            small_model(folder, source, paths, tiny),
            stream(folder, 6 if tiny else 12 * options.images, tiny),
            decoder(folder, tiny),
            precision(folder, *(real or (str(folder / "dino"), few, "random weights"))),
        ):
            for row in rows:
                print(row, flush=True)
        if DEVICE == "cuda" and not tiny:
            out_of_memory(folder, source)


if __name__ == "__main__":
    main()
