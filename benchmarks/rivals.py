"""Tars to tars with a model that costs nothing, in other tools: `python rivals.py NAME IN OUT`.

Each is written as its own documentation advises. It imports nothing of ours, as Daft needs an
environment of its own.
"""

import io
import os
import sys
import tarfile
import uuid
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, GRID, BATCH = 224, 32, 64
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def pixels_of(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    return np.array(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def model(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, ::GRID, ::GRID].reshape(len(pixels), -1).astype(np.float32)


def npy(vector: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), vector)
    return file.getvalue()


def loop(tars: list[str], out: Path) -> None:
    """WebDataset and a DataLoader with a worker for each core, which batch uint8 pixels."""
    import torch
    import webdataset as wds

    def collate(samples):
        return torch.from_numpy(np.stack([pixels_of(s["jpg"]) for s in samples])), samples

    dataset = wds.WebDataset(tars, shardshuffle=False, empty_check=False)
    loader = torch.utils.data.DataLoader(dataset, BATCH, num_workers=CORES, collate_fn=collate)
    with wds.ShardWriter(str(out / "%05d.tar"), maxcount=1000, verbose=0) as writer:
        for pixels, samples in loader:
            for sample, vector in zip(samples, model(pixels.numpy()), strict=True):
                writer.write(sample | {"v.npy": vector})


def ray_data(tars: list[str], out: Path) -> None:
    """Tasks decode, and an actor holds the model and asks for no CPU, as one on a GPU would."""
    import ray

    def decode(batch):
        return batch | {"pixels": np.stack([pixels_of(data) for data in batch["jpg"]])}

    class Embed:
        def __call__(self, batch):
            vectors = [npy(vector) for vector in model(batch.pop("pixels"))]
            return batch | {"v.npy": np.array(vectors, object)}

    ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    ray.data.DataContext.get_current().enable_progress_bars = False
    (
        ray.data.read_webdataset(tars, decoder=None)
        .map_batches(decode, batch_size=BATCH)
        .map_batches(
            Embed, batch_size=BATCH, compute=ray.data.ActorPoolStrategy(size=1), num_cpus=0
        )
        .write_webdataset(str(out), encoder=None)
    )


def daft(tars: list[str], out: Path) -> None:
    """Its own decoder and resize, which is bilinear. It has no writer of tars, and on two cores
    the `read_webdataset` of 0.7.26 hangs, so a generator function reads them."""
    import daft
    from daft import functions

    names = "jpg", "txt", "json"
    columns = {"key": daft.DataType.string(), **dict.fromkeys(names, daft.DataType.binary())}

    @daft.func(return_dtype=daft.DataType.struct(columns), unnest=True)
    def samples(path: str):
        with tarfile.open(path) as tar:
            for key, members in groupby(tar, lambda member: member.name.partition(".")[0]):
                found = {m.name.partition(".")[2]: tar.extractfile(m).read() for m in members}
                yield {"key": key, **found}

    @daft.cls
    class Embed:
        @daft.method.batch(return_dtype=daft.DataType.binary(), batch_size=BATCH)
        def __call__(self, images):
            return [npy(vector) for vector in model(np.stack(images.to_pylist()))]

    frame = daft.from_pydict({"path": tars}).into_batches(1).select(samples(daft.col("path")))
    decoded = functions.decode_image(daft.col("jpg"), mode="RGB")
    frame = frame.with_column("v.npy", Embed()(functions.resize(decoded, SIDE, SIDE)))
    for batch in frame.to_arrow_iter():
        with tarfile.open(out / f"{uuid.uuid4().hex}.tar", "w") as tar:
            for row in batch.to_pylist():
                for name in (*names, "v.npy"):
                    member = tarfile.TarInfo(f"{row['key']}.{name}")
                    member.size = len(row[name])
                    tar.addfile(member, io.BytesIO(row[name]))


if __name__ == "__main__":
    os.environ |= {"DO_NOT_TRACK": "1", "DAFT_PROGRESS_BAR": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    name, source, out = sys.argv[1:]
    Path(out).mkdir(exist_ok=True)
    run = {"loop": loop, "ray_data": ray_data, "daft": daft}[name]
    run(sorted(map(str, Path(source).glob("*.tar"))), Path(out))
