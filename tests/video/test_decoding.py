"""The traps of decoding, each on a generated file."""

import io
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import SampleError, SourceChangedError
from embedding_assets.core.large_file import LargeFile
from embedding_assets.core.options import Limits
from embedding_assets.video import open_video
from embedding_assets.video.frames import Frames
from embedding_assets.video.writing import clip_file
from tests.kit.data import jpeg
from tests.video.kit import STEP, av, decoded, grey, noise, numbered, ours, panning, written


def timeline(data):
    return open_video(data, Limits()).timeline


def chosen(data, **rule):
    """The numbers that the chosen frames show."""
    numbers = Frames(**rule).choose(timeline(data), None)
    return [round(frame.mean() / STEP) for frame in ours(data, np.unique(numbers))]


def reason(data, **limits):
    with pytest.raises(SampleError) as raised:
        ours(data, **limits)
    return str(raised.value)


FORMATS = {
    "mp4": {},
    "open GOPs": {"options": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}},
    "intra refresh": {"options": {"x264-params": "intra-refresh=1:ref=1"}},
    "fragmented": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": "log-level=none:pools=none"}},
    "mkv": {"form": "matroska"},
    "webm": {"form": "webm", "codec": "libvpx-vp9"},
    "vp8": {"form": "webm", "codec": "libvpx"},
    "ts": {"form": "mpegts"},
    "mpg": {"form": "mpeg", "codec": "mpeg2video", "rate": 25, "options": {"bf": "2"}},
    "avi": {"form": "avi"},
    "flv": {"form": "flv"},
    "raw h264": {"form": "h264", "rate": 25},
}


@pytest.mark.parametrize("name", FORMATS)
def test_any_frames_of_any_format_equal_those_of_a_plain_loop(name):
    data = written(panning(1, 50), **FORMATS[name])
    every, found = decoded(data), timeline(data)

    rate = FORMATS[name].get("rate", 10)
    np.testing.assert_allclose(found.times, np.arange(50) * 1e6 / rate, atol=1000)
    assert found.duration == pytest.approx(50e6 / rate, abs=1000)
    for numbers in (range(50), [49], [11, 12, 13], [0, 23, 35, 47], range(1, 50, 7)):
        np.testing.assert_array_equal(ours(data, numbers), [every[n] for n in numbers])


def test_reordered_frames_that_are_stamped_in_the_order_stored_come_in_the_order_shown():
    data = written(numbered(40), options={"x264-params": "b-adapt=0"})
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(filter(lambda packet: packet.size, source.demux())):
            packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            output.mux(packet)

    assert chosen(file.getvalue(), every=7) == list(range(0, 40, 7))


def test_only_the_packets_that_a_frame_needs_are_decoded():
    video = open_video(written(numbered(60), options={"sc_threshold": "0"}), Limits())

    assert np.flatnonzero(video._index.needed_for(np.array([48]), from_the_start=False)) == [48]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"count": 4}, [5, 15, 25, 35]),
        ({"fps": 2}, list(range(0, 40, 5))),
        ({"fps": 100, "max": 3}, [0, 1, 2]),
        ({"every": 16}, [0, 16, 32]),
    ],
)
def test_the_rules_choose_frames_also_if_time_starts_above_zero(rule, expected):
    data = written(numbered(40), "matroska", stamps=range(5000, 9000, 100))

    assert chosen(data, **rule) == expected


def test_a_variable_rate_is_sampled_by_time():
    stamps = [*range(0, 1000, 40), *range(1000, 4000, 500)]

    assert chosen(written(numbered(31), stamps=stamps), fps=1) == [0, 25, 27, 29]


def test_frames_that_an_edit_list_hides_do_not_count():
    data = written(numbered(50), stamps=range(-1000, 4000, 100))

    assert len(timeline(data).times) == len(decoded(data)) == 40
    assert chosen(data, every=20) == [10, 30]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_and_mirroring_are_applied(degrees, mirrored):
    frames = panning(2, 1)
    data = written(frames, setup=lambda s: s.set_display_rotation(degrees, hflip=mirrored))

    turned = np.rot90(decoded(data)[0], degrees // 90)
    np.testing.assert_array_equal(ours(data)[0], turned[:, ::-1] if mirrored else turned)
    assert open_video(data, Limits()).header()["geometry"][:2].tolist() == [*turned.shape[1::-1]]


def test_pixels_are_made_square_before_rotating():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    assert ours(written(numbered(2), setup=setup))[0].shape == (96, 48, 3)


def yuv(values, size, **tags):
    planes = np.stack([np.full(size[::-1], value, np.uint8) for value in values])
    frame = av.VideoFrame.from_ndarray(planes, format="yuv444p")

    def setup(stream):
        stream.pix_fmt = "yuv444p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    return written([frame], setup=setup, options={"crf": "0"})


@pytest.mark.parametrize(
    ("values", "size", "tags"),
    [
        ((63, 102, 240), (64, 48), {"colorspace": 1, "color_range": 1}),
        ((63, 102, 240), (1280, 720), {}),
        ((81, 90, 240), (64, 48), {}),
        ((81, 90, 240), (1280, 720), {"colorspace": 5, "color_range": 1}),
        ((76, 85, 255), (64, 48), {"colorspace": 5, "color_range": 2}),
    ],
    ids=["BT.709", "untagged HD", "untagged SD", "BT.601 in HD", "full range"],
)
def test_red_is_red_under_each_colour_matrix(values, size, tags):
    np.testing.assert_allclose(ours(yuv(values, size, **tags))[0][9, 9], (255, 0, 0), atol=2)


def test_hdr_white_is_mapped_to_a_bright_grey():
    """PQ has its reference white, 203 nits, at 58%. Left as it is, that is a middle grey."""
    tags = {"color_trc": 16, "color_primaries": 9, "colorspace": 9, "color_range": 1}
    data = yuv((143, 128, 128), (64, 48), **tags)

    assert decoded(data)[0].mean() < 155
    assert ours(data)[0].mean() > 180


def test_each_frame_keeps_its_size_and_time_goes_on_where_two_streams_are_joined():
    data = written(numbered(10), "mpegts") + written(numbered(10, (96, 64)), "mpegts")

    assert [frame.shape[1] for frame in ours(data)] == [64] * 10 + [96] * 10
    np.testing.assert_allclose(timeline(data).times, np.arange(20) * 100_000, atol=1000)


@pytest.mark.parametrize("form", ["GIF", "WEBP", "PNG"])
def test_an_animated_image_is_a_video(form):
    images, file = list(map(Image.fromarray, numbered(5))), io.BytesIO()
    options = {"duration": [100, 200, 100, 300, 100], "lossless": True}
    images[0].save(file, form, save_all=True, append_images=images[1:], **options)

    assert timeline(file.getvalue()).times.tolist() == [0, 100_000, 300_000, 400_000, 700_000]
    np.testing.assert_array_equal(ours(file.getvalue(), [1, 4]), [grey(1), grey(4)])


def test_a_still_image_is_a_video_of_one_frame():
    np.testing.assert_array_equal(ours(jpeg(1)), [np.asarray(Image.open(io.BytesIO(jpeg(1))))])


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({}, "video_corrupt: it is cut short"),
        ({"muxer": {"movflags": "frag_keyframe+empty_moov"}}, "video_truncated"),
        ({"form": "matroska"}, "video_truncated"),
        ({"form": "avi"}, "video_truncated"),
    ],
)
def test_a_file_that_is_cut_short_fails(options, code):
    data = written(noise(40), **options)

    assert reason(data[: len(data) // 2]).startswith(code)


def test_a_cut_file_with_its_header_first_fails_though_the_wanted_frame_is_whole(tmp_path):
    with av.open(io.BytesIO(written(noise(40)))) as source:
        options = {"movflags": "faststart"}
        with av.open(str(tmp_path / "a.mp4"), "w", options=options) as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            for packet in filter(lambda packet: packet.size, source.demux()):
                packet.stream = stream
                output.mux(packet)
    data = (tmp_path / "a.mp4").read_bytes()

    with pytest.raises(SampleError, match="video_truncated"):
        ours(data[: len(data) // 2], [0])


def test_zeroed_bytes_fail_a_file():
    data = bytearray(written(noise(40)))
    data[len(data) // 2 : len(data) // 2 + 9000] = bytes(9000)

    assert reason(bytes(data)).startswith("video_corrupt")


def with_sound(seconds, form, add_picture=lambda output: None):
    with av.open(file := io.BytesIO(), "w", format=form) as output:
        sound = output.add_stream("aac", 8000, layout="mono")
        add_picture(output)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), "f4"), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        output.mux([*sound.encode(frame), *sound.encode(None)])
    return file.getvalue()


def pictures(codec, pixels, count, disposition=0):
    def add(output):
        stream = output.add_stream(codec, 10, width=64, height=48, pix_fmt=pixels)
        stream.disposition = disposition
        for frame in [*map(av.VideoFrame.from_ndarray, numbered(count)), None]:
            output.mux(stream.encode(frame))

    return add


def test_sound_alone_or_with_a_cover_is_no_video():
    assert reason(with_sound(1, "mp4")).startswith("not_a_video")
    assert reason(with_sound(1, "mp4", pictures("mjpeg", "yuvj420p", 1, 1024))).startswith(
        "not_a_video"
    )


def test_sound_that_outlasts_the_picture_is_not_taken_for_a_cut():
    assert len(ours(with_sound(4, "matroska", pictures("libx264", "yuv420p", 10)))) == 10


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile secret.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsecret.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(text, tmp_path, monkeypatch):
    (tmp_path / "secret.ts").write_bytes(written(numbered(10), "mpegts"))
    monkeypatch.chdir(tmp_path)

    assert reason(text.encode()).startswith("not_a_video")


@pytest.mark.parametrize("form", ["mp4", "mpegts"])
def test_the_limits_refuse_a_video(form):
    data = written(numbered(40), form)

    assert "limits.max_video_pixels" in reason(data, max_video_pixels=3000)
    assert "limits.max_video_seconds" in reason(data, max_video_seconds=3)


def test_a_large_file_is_read_in_pieces_and_never_once_it_has_changed(tmp_path):
    (file := tmp_path / "a.mp4").write_bytes(data := written(noise(40)))
    large = LargeFile(file.open("rb"), digest_bytes(data), file)
    np.testing.assert_array_equal(ours(large, [3, 30]), decoded(data)[3::27])

    file.write_bytes(written(noise(41)))

    with pytest.raises(SourceChangedError):
        ours(large)
    with pytest.raises(SourceChangedError):
        LargeFile(file.open("rb"), digest_bytes(data), file)


@pytest.mark.parametrize("size", [(64, 48), (63, 47)])
def test_a_clip_s_file_has_exactly_its_frames(size):
    source = written(panning(3, 40, size), setup=lambda s: setattr(s, "pix_fmt", "yuv444p"))
    video = open_video(source, Limits())

    data = clip_file(video, (1_500_000, 2_700_000))

    errors = np.abs(np.array(decoded(data), int)[:, None] - decoded(source)).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(15, 27))
    assert errors.min(axis=1).max() < 5
    assert timeline(data).duration == 1_200_000
    assert data == clip_file(video, (1_500_000, 2_700_000))
