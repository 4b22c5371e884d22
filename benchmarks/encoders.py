"""Real models on the CPU, against the loops that they replace."""

import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import baselines, data, ray_data
from benchmarks.harness import Ours, Row, alternate, faster, require_close, timed
from embedding_assets import open_dataset
from embedding_assets.execution.engine import Engine
from embedding_assets.execution.events import ignore_event
from embedding_assets.scan.scan import scan_source
from embedding_assets.store.columns import ColumnReader

DINO = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIGLIP = "google/siglip-base-patch16-224"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tars_of(column: str) -> dict:
    return {
        "filtered_shards": {"kind": "webdataset", "path": "shards", "arrays": {"v.npy": column}}
    }


def best_batch(forward, pixels: torch.Tensor, sizes: tuple[int, ...]) -> int:
    some = pixels[: max(sizes)]
    return min(
        sizes,
        key=lambda n: min(
            timed(partial(baselines.bare_forward, forward, some, n)) for _ in range(2)
        ),
    )


def images(folder: Path, count: int = 192) -> Iterator[Row]:
    paths, source = data.captioned_photos(folder, count)
    ours = Ours(
        folder / "ours",
        source=source,
        image_embeddings={"dino": {"model": DINO, "precision": "float32"}},
        exports=tars_of("dino/image"),
    )
    model, processor, outputs = baselines.load(DINO), baselines.image_processor(DINO), {}

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        return model(pixels).pooler_output

    def loop() -> None:
        vectors = baselines.image_vectors(paths, processor, forward)
        outputs["loop"] = baselines.write_tar(folder / "loop.tar", zip(paths, vectors, strict=True))

    def on_ray() -> float:
        seconds, outputs["ray"] = ray_data.image_vectors(DINO, paths, folder / "ray.tar")
        return seconds

    def check() -> None:
        for theirs in outputs.values():
            require_close(ours.arrays("dino/image"), theirs, 1e-4)

    pixels = torch.stack([baselines.Photos(paths, processor)[n] for n in range(count)])
    batch = best_batch(forward, pixels, (1, 2, 4, 8, 16, 32))
    bare = partial(baselines.bare_forward, forward, pixels, batch)
    seconds = alternate(
        {
            "ours": ours.first_run,
            "bare": partial(timed, bare),
            "loop": partial(timed, loop),
            "ray": on_ray,
        },
        check,
    )
    row = partial(
        faster,
        f"Image vectors, DINOv2-small, {count} files to tars",
        count=count,
        ours=seconds["ours"],
    )
    yield row(
        f"the bare forward pass, at its best batch ({batch})", theirs=seconds["bare"], target=0.9
    )
    yield row("the plain loop", theirs=seconds["loop"], target=1.1)
    yield row("Ray Data `map_batches`", theirs=seconds["ray"], target=1.1)


def _states(
    folder: Path, name: str, work: str, count: int, length: int, layer: int, target: float
) -> Iterator[Row]:
    from transformers import AutoTokenizer

    texts, counts = data.texts(count, 23), []
    encoder = {"model": name, "output": "tokens", "max_length": length, "layer": layer}
    ours = Ours(
        folder / "ours", source=data.text_source(folder, texts), text_embeddings={"text": encoder}
    )
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name, padding_side="right"),
        baselines.load(name),
    )
    model.config.use_cache = False

    def loop() -> None:
        counts[:] = baselines.padded_states(
            folder / "loop.h5", texts, tokenizer, model, length, layer
        )

    def check() -> None:
        require_close(
            ours.arrays("text/caption"), baselines.real_rows(folder / "loop.h5", counts), 1e-4
        )

    seconds = alternate({"ours": ours.first_run, "loop": partial(timed, loop)}, check)
    work = f"{work}, {count} texts of {np.mean(counts):.0f} tokens"
    yield faster(
        work, f"the loop padded to {length}", count, seconds["ours"], seconds["loop"], target
    )
    if layer == -1:
        stored = sum(
            path.stat().st_size for path in (ours.folder / "store").rglob("*") if path.is_file()
        )
        theirs = (folder / "loop.h5").stat().st_size
        yield Row(
            work,
            "its bytes",
            f"{stored / 1e6:.1f} MB, {theirs / 1e6:.0f} MB",
            stored / theirs,
            0.1,
            True,
        )


def tokens(folder: Path) -> Iterator[Row]:
    return _states(folder, MINILM, "Token states, MiniLM", 256, 512, -1, 12)


def decoder(folder: Path) -> Iterator[Row]:
    return _states(folder, SMOLLM, "Decoder states, SmolLM2-135M, layer -2", 64, 256, -2, 6)


def pooled(folder: Path, count: int = 4000) -> Iterator[Row]:
    from sentence_transformers import SentenceTransformer

    texts, model = data.texts(count, 23), SentenceTransformer(MINILM, device="cpu")
    ours = Ours(
        folder / "ours",
        source=data.text_source(folder, texts),
        text_embeddings={"text": {"model": MINILM}},
    )
    seconds = alternate(
        {
            "ours": ours.first_run,
            "encode": partial(timed, lambda: np.save(folder / "v.npy", model.encode(texts))),
        },
        lambda: require_close(ours.arrays("text/caption"), np.load(folder / "v.npy"), 1e-4),
    )
    work = f"Pooled text, MiniLM, {count:,} rows, table to store"
    yield faster(
        work, "`SentenceTransformer.encode`", count, seconds["ours"], seconds["encode"], 1.0
    )


def _wikipedia_captions(count: int) -> list[list[str]]:
    """Eight cells an image. A page has one to five images, which share its title and description;
    a section's title is often one of a few, and some cells are blank."""
    chance, rows = random.Random(0), []
    usual = [data.sentence(chance, 1) for _ in range(6)]
    while len(rows) < count:
        title, about = data.sentence(chance, 3), data.sentence(chance, 40)
        for _ in range(chance.randint(1, 5)):
            section = chance.choice(["", chance.choice(usual), data.sentence(chance, 2)])
            own = [
                data.sentence(chance, n) * (chance.random() < p)
                for n, p in ((9, 0.5), (14, 0.9), (6, 0.15))
            ]
            context = data.sentence(chance, 45) if section else about
            rows.append(
                [title, section, f"{title} / {section}" if section else title, *own, about, context]
            )
    return rows[:count]


def captions(folder: Path, count: int = 32) -> Iterator[Row]:
    from transformers import AutoTokenizer

    (paths, source), cells = data.captioned_photos(folder, count), _wikipedia_captions(count)
    columns = [f"c{number}" for number in range(8)]
    data.table(
        Path(source["path"]),
        ["id", *columns],
        ([p.stem, *row] for p, row in zip(paths, cells, strict=True)),
    )
    ours = Ours(
        folder / "ours",
        source=source | {"texts": {"caption": columns}},
        text_embeddings={"text": {"model": SIGLIP}},
        image_embeddings={"picture": {"model": SIGLIP, "precision": "float32"}},
        filters=[
            {
                "kind": "caption_similarity",
                "image": "picture/image",
                "text": "text/caption",
                "threshold": 0.04,
            }
        ],
    )
    model, processor = baselines.load(SIGLIP), baselines.image_processor(SIGLIP)
    tokenizer, best = AutoTokenizer.from_pretrained(SIGLIP), []

    @torch.inference_mode()
    def loop() -> None:
        best.clear()
        vectors = baselines.image_vectors(
            paths, processor, lambda p: model.get_image_features(p).pooler_output
        )
        for vector, row in zip(vectors, cells, strict=True):
            inputs = tokenizer(
                list(filter(None, row)), padding="max_length", truncation=True, return_tensors="pt"
            )
            found = model.get_text_features(**inputs).pooler_output
            best.append(torch.cosine_similarity(found, torch.from_numpy(vector)[None]).max().item())

    def check() -> None:
        require_close(
            [open_dataset(ours.file).table()["caption_similarity"].to_numpy()],
            [np.array(best)],
            1e-3,
        )

    seconds = alternate({"ours": ours.first_run, "loop": partial(timed, loop)}, check)
    candidates = [text for row in cells for text in row if text]
    work = f"Caption filter, SigLIP, {count} images, {len(candidates)} captions"
    work += f", {len(set(candidates))} distinct"
    yield faster(
        work, "a call for each image's captions", count, seconds["ours"], seconds["loop"], 1.3
    )


def preprocessing(folder: Path, count: int = 400) -> Iterator[Row]:
    paths, source = data.captioned_photos(folder, count)
    ours = Ours(
        folder / "ours",
        source=source,
        image_embeddings={"dino": {"model": DINO}},
        preprocess={"cache_pixels": True},
    )
    ours_pixels, their_pixels = [], []

    def stage() -> float:
        ours.clear()
        with ours.graph() as graph:
            scan_source(graph.pipeline, graph.store)
            update = partial(Engine(graph).update, partitions=["00000"], report=ignore_event)
            list(update([graph.manifest]))
            seconds = timed(lambda: list(update([graph.preprocess])))
            (column,) = graph.preprocess.layout()[graph.dataset.fields["image"]].pixels
            reader = ColumnReader(column, column.receipt("00000"))
            ours_pixels[:] = [reader.read(reader.items[path.stem][0])["pixels"] for path in paths]
        return seconds

    def pillow() -> None:
        their_pixels.clear()
        for path in paths:
            image = Image.open(path).convert("RGB")
            width, height = (int(256 * side / min(image.size)) for side in image.size)
            left, top = (width - 224) // 2, (height - 224) // 2
            image = image.resize((width, height), Image.Resampling.BICUBIC)
            their_pixels.append(np.asarray(image.crop((left, top, left + 224, top + 224))))

    def check() -> None:
        if (levels := np.abs(np.int16(ours_pixels) - np.int16(their_pixels)).max()) > 2:
            raise SystemExit(f"The pixels differ from Pillow's by {levels} grey levels.")

    seconds = alternate({"ours": stage, "pillow": partial(timed, pillow)}, check)
    work = f"Preprocessing, {count} files to stored pixels, {baselines.CORES} cores"
    yield faster(
        work,
        "Pillow on one core",
        count,
        seconds["ours"],
        seconds["pillow"],
        0.85 * baselines.CORES,
    )
