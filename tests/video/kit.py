"""Small generated videos, in which a frame's grey level gives its number."""

import io
from fractions import Fraction

import numpy as np
import pytest

from embedding_assets.core.options import Limits
from embedding_assets.video import open_video
from tests.kit.data import picture

av = pytest.importorskip("av")
STEP = 4


def grey(number, size=(64, 48)):
    return np.full((size[1], size[0], 3), STEP * number % 256, np.uint8)


def numbered(count, size=(64, 48)):
    return [grey(number, size) for number in range(count)]


def panning(seed, count, size=(64, 48)):
    """A smooth picture that moves by a pixel in each frame."""
    wide = np.asarray(picture(seed, (size[0] + count, size[1])))
    return [np.ascontiguousarray(wide[:, n : n + size[0]]) for n in range(count)]


def noise(count, size=(64, 48)):
    return list(np.random.default_rng(0).integers(0, 256, (count, size[1], size[0], 3), np.uint8))


def written(
    frames,
    form="mp4",
    *,
    rate=10,
    codec="libx264",
    stamps=None,
    setup=None,
    options=None,
    muxer=None,
):
    """The bytes of a video. `stamps` are in milliseconds, and `setup` gets the stream."""
    with av.open(file := io.BytesIO(), "w", format=form, options=muxer or {}) as output:
        usual = {"crf": "10", "g": "12", "bf": "2"} if codec == "libx264" else {"g": "12"}
        stream = output.add_stream(codec, rate, options=usual | (options or {}))
        first = frames[0]
        size = first.shape[1::-1] if isinstance(first, np.ndarray) else (first.width, first.height)
        stream.width, stream.height, stream.pix_fmt = *size, "yuv420p"
        stream.codec_context.thread_count = 1
        if stamps is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        for number, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(frame, format="rgb24")
            if stamps is not None:
                frame.pts, frame.time_base = stamps[number], Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def decoded(data):
    """Every frame, by a plain PyAV loop."""
    with av.open(io.BytesIO(data)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def ours(data, numbers=None, **limits):
    video = open_video(data, Limits(**limits))
    numbers = np.arange(len(video.timeline.times)) if numbers is None else np.array(numbers)
    return [np.asarray(frame.pixels("apply", "white")) for frame in video.frames(numbers)]


PLUGINS = """
import numpy as np
from embedding_assets.plugins import Captioner, ImageEncoder

class Colour(ImageEncoder):
    def encode(self, model, images):
        return np.array([[*np.asarray(image).mean(axis=(0, 1)), 50] for image in images])

class Brightness(Captioner):
    def generate(self, model, images, prompts):
        return [f"{p} {round(np.asarray(image).mean())}" for image, p in zip(images, prompts)]
"""
COLOUR = {"kind": "video_plugins:Colour"}


def colour_of(frame):
    return np.array([*frame.mean(axis=(0, 1)), 50])


def with_videos(project, videos, **sections):
    """A folder of videos, each with a caption. `videos` maps names to bytes."""
    project.write("video_plugins.py", PLUGINS)
    for name, data in videos.items():
        project.write(f"videos/{name}", data)
        project.write(f"videos/{name.rpartition('.')[0]}.txt", f"a film called {name}")
    source = {"kind": "folder", "path": "videos", "media": "video"}
    return project.configure(
        **{"source": source, "video_embeddings": {"colour": COLOUR}} | sections
    )


def count_decodes(monkeypatch):
    """Return a list that gains an entry each time that frames of a video are decoded."""
    from embedding_assets.video.container import Container

    calls, frames = [], Container.frames

    def counting(self, numbers, *rest):
        calls.append(numbers.tolist())
        return frames(self, numbers, *rest)

    monkeypatch.setattr(Container, "frames", counting)
    return calls
