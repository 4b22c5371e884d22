"""Videos through a model that costs nothing, against a PyAV and DataLoader loop."""

import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.harness import Ours, Row, alternate, faster, process, require_close, totals

_MODEL = "google/siglip-base-patch16-224"
_RATE = 30
_THEIRS = """
import sys
from pathlib import Path
import av, numpy as np, torch
from PIL import Image

class Videos(torch.utils.data.Dataset):
    paths = sorted(Path(sys.argv[1], "videos").iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with av.open(str(self.paths[index])) as file:
            stream, frames = file.streams.video[0], []
            wanted = [int((n + 0.5) * stream.frames / 8) for n in range(8)]
            for number, frame in enumerate(file.decode(stream)):
                if number in wanted:
                    frames.append(np.asarray(frame.to_image().resize((224, 224), Image.BICUBIC)))
                if number == wanted[-1]:
                    return np.stack(frames)

loader = torch.utils.data.DataLoader(Videos(), 4, num_workers=int(sys.argv[2]))
np.save(Path(sys.argv[1], "theirs.npy"), torch.cat([batch[:, :, ::32, ::32] for batch in loader]))
"""


def _write(path: Path, seed: int, seconds: int, size: tuple[int, int]) -> None:
    """A pan across a textured picture, with x264's default keyframes and B-frames."""
    import av

    random, (width, height) = np.random.default_rng(seed), size
    wide = np.asarray(data.photo(seed, 2 * width).resize((2 * width, height)), np.int16)
    wide = (wide + random.integers(-12, 13, (height, 2 * width, 1))).clip(0, 255).astype(np.uint8)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(
            "libx264", _RATE, {"preset": "veryfast"}, width=width, height=height
        )
        for number in range(seconds * _RATE):
            left = abs(2 * number % (2 * width) - width)
            frame = np.ascontiguousarray(wide[:, left : left + width])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode(None))


def _repeat(source: Path, path: Path, times: int, title: str) -> None:
    """Copy the packets. The title makes the file's bytes its own, so that nothing is reused."""
    import av

    with av.open(str(path), "w") as output:
        output.metadata["title"], stream = title, None
        for turn in range(times):
            with av.open(str(source)) as file:
                own = file.streams.video[0]
                stream = stream or output.add_stream_from_template(own)
                for packet in filter(lambda packet: packet.size, file.demux(own)):
                    packet.pts += turn * own.duration
                    packet.dts += turn * own.duration
                    packet.stream = stream
                    output.mux(packet)


def _pipeline(folder: Path, sources: list[Path], count: int, times: int, frames: dict) -> Ours:
    (folder / "videos").mkdir(parents=True)
    for number in range(count):
        _repeat(
            sources[number % len(sources)], folder / f"videos/{number:05d}.mp4", times, str(number)
        )
    return Ours(
        folder,
        source={"kind": "folder", "path": "videos", "media": "video"},
        video_embeddings={"v": {"model": _MODEL, "frames": frames, "output": "frames"}},
    )


def videos(folder: Path, count: int = 200) -> Iterator[Row]:
    """Whole processes. Start-up is taken out as the time of the same work on one video."""
    sources = [folder / f"{seed}.mp4" for seed in range(2)]
    for seed, path in enumerate(sources):
        _write(path, seed, 10, (640, 360))
    many, one = (_pipeline(folder / str(n), sources, n, 1, {"count": 8}) for n in (count + 1, 1))

    def ours(pipeline: Ours) -> float:
        pipeline.clear()
        return pipeline.command(rate=float("inf")).seconds

    def theirs(pipeline: Ours) -> float:
        cores = len(os.sched_getaffinity(0))
        return process([sys.executable, "-c", _THEIRS, str(pipeline.folder), str(cores)]).seconds

    def check() -> None:
        pixels = np.load(many.folder / "theirs.npy")
        require_close(many.arrays("v/video"), pixels.reshape(len(pixels), 8, -1), 0.01)

    ours(one)  # It fetches the model.
    runs = {"ours, one": partial(ours, one), "theirs, one": partial(theirs, one)}
    taken = alternate(runs | {"ours": partial(ours, many), "theirs": partial(theirs, many)}, check)
    own, other = (taken[name] - taken[f"{name}, one"] for name in ("ours", "theirs"))
    yield faster("8 frames of 10-second videos", "PyAV and DataLoader", count, own, other, 1.5)

    peaks = []
    for minutes in (10, 1):
        long = _pipeline(folder / f"{minutes} minutes", sources, 1, 6 * minutes, {"fps": 2})
        shutil.copytree(one.folder / "store", long.folder / "store")
        long.clear()
        peaks.append(totals(long.arguments(rate=float("inf"))).megabytes)
    figures = "{:,.0f} MB, {:,.0f} MB".format(*peaks)
    yield Row(
        "Peak memory for 10 minutes at 2 fps", "1 minute", figures, peaks[0] / peaks[1], 1.3, True
    )
