"""Image encoders on a GPU: rates, precision, and running out of memory."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks import architectures, baselines, data
from benchmarks.encoders import best_batch, tars_of
from benchmarks.gpu import DEVICE, HALF, TOLERANCE
from benchmarks.harness import Ours, Row, alternate, faster, require_close, timed


def _against_a_loop(
    folder: Path, name: str, source: dict, paths: list[Path], forward, **others
) -> dict[str, float]:
    ours = Ours(
        folder,
        source=source,
        image_embeddings={"model": {"model": name}},
        exports=tars_of("model/image"),
        compute={"device": DEVICE},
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
    yield _compiled(half, pixels[: len(pixels) // batch * batch], batch, tiny)


def _compiled(model, pixels: torch.Tensor, batch: int, tiny: bool) -> Row:
    """What `torch.compile` would gain. The pipeline does not use it."""
    compiled = torch.compile(model, backend="eager" if tiny else "inductor")
    forward = partial(baselines.bare_forward, pixels=pixels, batch=batch)
    compiling = timed(partial(baselines.bare_forward, compiled, pixels[:batch], batch))

    @torch.inference_mode()
    def check() -> None:
        vectors = (m(pixels[:batch]).pooler_output.float().cpu().numpy() for m in (compiled, model))
        require_close(*vectors, TOLERANCE)

    ways = {"compiled": compiled, "eager": model}
    seconds = alternate({n: partial(timed, partial(forward, m)) for n, m in ways.items()}, check)
    work = f"`torch.compile` on the bare DINOv2-large, after {compiling:.0f} s of compiling"
    return faster(work, "no compiling", len(pixels), *seconds.values(), 1)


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
            compute={"nvjpeg": nvjpeg, "device": DEVICE},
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


def several_gpus(folder: Path) -> Iterator[Row]:
    """All visible GPUs against the first, on the tars and the model that `stream` used."""
    runs = {
        device: Ours(
            folder / f"on {device}",
            source={"kind": "webdataset", "path": f"{folder}/tars/*.tar"},
            image_embeddings={"model": {"model": str(folder / "dino")}},
            preprocess={"cache_pixels": False},
            compute={"device": device},
        )
        for device in ("auto", DEVICE)
    }
    runs["auto"].first_run()  # The servers of the further GPUs start during a run.
    seconds = alternate(
        {device: ours.first_run for device, ours in runs.items()},
        lambda: require_close(*(ours.arrays("model/image") for ours in runs.values()), TOLERANCE),
    )
    count, gpus = len(runs["auto"].arrays("model/image")), torch.cuda.device_count() or 1
    yield faster(
        f"Every device ({gpus}), DINOv2-large", "one", count, *seconds.values(), 0.9 * gpus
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
    cramped = Ours(
        folder / "cramped", compute={"batch_size": 1000, "device": DEVICE, "workers": 1}, **spec
    )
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
