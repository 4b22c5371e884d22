"""Videos and clips through whole pipelines."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from embedding_assets import load_encoder
from embedding_assets.core.errors import PipelineError
from embedding_assets.encoders import VIDEO_KINDS
from embedding_assets.filters import FILTER_KINDS
from embedding_assets.stages import spool
from embedding_assets.video.clips import Clips
from embedding_assets.video.frames import Frames
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes
from tests.kit.models import WIDTH
from tests.kit.project import computed
from tests.video.kit import (
    COLOUR,
    colour_of,
    count_decodes,
    decoded,
    grey,
    noise,
    numbered,
    panning,
    with_videos,
    written,
)

MIDDLES = [2, 7, 12, 17, 22, 27, 32, 37]
SCENES = {"shot": {"scenes": True}}


def film(seed=1):
    return written(panning(seed, 40))


def three_scenes():
    """Of 2, 3 and 2 seconds. The second one stands still."""
    return written([*panning(1, 20), *panning(5, 1) * 30, *panning(9, 20)])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def clip_vectors(folder, frames):
    from transformers import AutoImageProcessor, CLIPModel

    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor(list(map(Image.fromarray, frames)), return_tensors="pt")
    with torch.no_grad():
        return CLIPModel.from_pretrained(folder).get_image_features(**pixels).pooler_output.numpy()


def test_an_image_model_gives_each_frame_s_vector_or_their_mean_from_one_decode(
    project, models, monkeypatch
):
    clip = {"model": models.clip, "precision": "float32"}
    encoders = {
        "mean": clip,
        "each": clip | {"output": "frames", "frames": {"fps": 2}},
        "colour": COLOUR,
    }
    with_videos(
        project,
        {"a.mp4": film(), "b.jpg": jpeg(1)},
        video_embeddings=encoders,
        filters=[{"kind": "motion"}],
    )
    decodes = count_decodes(monkeypatch)

    assert project.run()["kept"] == 2

    assert [len(numbers) > 1 for numbers in decodes] == [False, True]  # The header's is one frame.
    data, vectors = project.data(), clip_vectors(models.clip, decoded(film()))
    np.testing.assert_allclose(data.get("a.mp4", "each/video"), vectors[::5], atol=1e-4)
    np.testing.assert_allclose(data.get("a.mp4", "each/video:times"), np.arange(8) / 2)
    mean = unit(unit(vectors[MIDDLES]).mean(axis=0))
    np.testing.assert_allclose(data.get("a.mp4", "mean/video"), mean, atol=1e-5)
    still = clip_vectors(models.clip, [np.asarray(Image.open(io.BytesIO(jpeg(1))))])
    np.testing.assert_allclose(data.get("b.jpg", "each/video"), still, atol=1e-4)
    encoded = load_encoder(project.file, "mean").encode(project / "videos/a.mp4")
    np.testing.assert_allclose(encoded["embedding"][0], mean, atol=1e-5)
    assert set(data.search("a film", column="mean/video").key) == {"a.mp4", "b.jpg"}


def test_an_encoder_decodes_again_what_the_spool_had_no_room_for(project, monkeypatch):
    monkeypatch.setattr(spool, "_MOST_BYTES", 30_000)
    each = COLOUR | {"output": "frames", "frames": {"every": 1}}
    with_videos(project, {"a.mp4": film()}, video_embeddings={"first": COLOUR, "each": each}).run()

    expected = list(map(colour_of, decoded(film())))
    np.testing.assert_allclose(project.data().get("a.mp4", "each/video"), expected, rtol=1e-6)


def xclip(folder):
    from transformers import VideoMAEImageProcessorPil, XCLIPConfig, XCLIPModel

    from tests.kit.models import letter_tokenizer

    shape = {
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    mixer = {"mit_hidden_size": 16, "mit_intermediate_size": 32, "mit_num_attention_heads": 2}
    vision = shape | mixer | {"image_size": 32, "patch_size": 16, "num_frames": 8}
    text = shape | {"vocab_size": 99, "eos_token_id": 98, "bos_token_id": 2, "pad_token_id": 0}
    config = XCLIPConfig(
        text_config=text, vision_config=vision, projection_dim=16, prompt_num_attention_heads=2
    )
    XCLIPModel(config).save_pretrained(folder)
    letter_tokenizer(77).save_pretrained(folder)
    VideoMAEImageProcessorPil(
        size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
    ).save_pretrained(folder)


def videomae(folder):
    from transformers import (
        VideoMAEConfig,
        VideoMAEForVideoClassification,
        VideoMAEImageProcessorPil,
    )

    shape = {
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    VideoMAEForVideoClassification(
        VideoMAEConfig(image_size=32, num_frames=8, **shape)
    ).save_pretrained(folder)
    VideoMAEImageProcessorPil(
        size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
    ).save_pretrained(folder)


def vjepa2(folder):
    from transformers import VideoMAEImageProcessorPil, VJEPA2Config, VJEPA2Model

    shape = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    predictor = {f"pred_{name}": value for name, value in shape.items()}
    VJEPA2Model(
        VJEPA2Config(crop_size=32, frames_per_clip=8, **shape, **predictor)
    ).save_pretrained(folder)
    VideoMAEImageProcessorPil(
        size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
    ).save_pretrained(folder)


@pytest.mark.parametrize("make", [xclip, videomae, vjepa2])
def test_a_video_model_gives_its_own_output(project, models, make):
    import transformers

    folder = models.made_by(make)
    with_videos(
        project,
        {"a.mp4": film(), "b.mp4": film(2)},
        video_embeddings={"v": {"model": folder, "precision": "float32"}},
    ).run()

    processor = transformers.VideoMAEImageProcessorPil.from_pretrained(folder)
    pixels = processor([decoded(film())[n] for n in MIDDLES], return_tensors="pt").pixel_values
    name = json.loads(open(f"{folder}/config.json").read())["architectures"][0]  # noqa: SIM115
    model = getattr(transformers, name).from_pretrained(folder).requires_grad_(False)
    if make is xclip:
        expected = model.get_video_features(pixels).pooler_output
        assert len(project.data().search("a film")) == 2
    elif make is videomae:
        model.classifier = torch.nn.Identity()
        expected = model(pixels).logits
    else:
        expected = model.get_vision_features(pixels).mean(1)
    np.testing.assert_allclose(project.data().get("a.mp4", "v/video"), expected[0], atol=1e-4)
    project.configure(video_embeddings={"v": {"model": folder, "frames": {"count": 5}}})
    assert "Set `frames: {count: 8}`" in project.cli("plan").err


def test_a_change_costs_only_what_it_touches(project, models, monkeypatch):
    sections = {"clips": SCENES, "text_embeddings": {"t": {"model": models.bert}}}
    videos = {
        "a.mp4": three_scenes(),
        "b.mp4": film(),
        "cut.mkv": written(noise(40), "matroska")[:50_000],
    }
    with_videos(project, videos, filters=[{"kind": "motion", "threshold": 0.002}], **sections).run()
    assert project.outcomes()["cut.mkv"][1].startswith("video_truncated")
    decodes = count_decodes(monkeypatch)

    project.write("videos/a.txt", "another caption")
    assert (
        computed(project.plan())
        == computed(project.run())
        == {"t/caption": 1, "colour/shot": 0, "video_motion/shot": 0}
    )
    project.configure(filters=[{"kind": "motion", "threshold": 0}])
    assert not any(computed(project.run()).values())
    (project / "videos/a.mp4").rename(project / "videos/a.mov")
    assert not any(computed(project.run()).values())
    assert decodes == []

    project.write("videos/b.mp4", film(7))
    assert (
        computed(project.plan())
        == computed(project.run())
        == {"t/caption": 0, "colour/shot": 1, "video_motion/shot": 1}
    )
    assert len(decodes) == 3  # Its scenes, its header, and both columns together.
    assert "new video" in project.cli("diff").out


def test_bad_videos_fail_alone_with_their_reasons(project):
    damaged = bytearray(written(noise(40)))
    damaged[20_000:40_000] = bytes(20_000)
    files = {"good": film(), "page": b"<html>", "damaged": bytes(damaged), "empty": b""}
    for name, data in files.items():
        project.write(f"clips/{name}.mp4", data)
    project.write("list.csv", csv_text([{"id": name} for name in (*files, "gone")]))
    source = {
        "kind": "table",
        "path": "list.csv",
        "key": "id",
        "videos": {"video": "clips/{id}.mp4"},
    }
    with_videos(project, {}, source=source).run()

    codes = {key: reason.partition(":")[0] for key, (_, reason) in project.outcomes().items()}
    assert codes == {
        "good": "",
        "page": "not_a_video",
        "damaged": "video_corrupt",
        "empty": "video_empty",
        "gone": "video_missing",
    }


@pytest.mark.parametrize(
    ("options", "spans"),
    [
        ({"scenes": True}, [(0, 2), (2, 5), (5, 7)]),
        ({"scenes": True, "min_seconds": 2.5}, [(2, 5)]),
        ({"scenes": True, "max_seconds": 2}, [(0, 2), (2, 3.5), (3.5, 5), (5, 7)]),
        ({"seconds": 3}, [(0, 3), (3, 6), (6, 7)]),
        ({"windows": {"frames": 12, "fps": 5, "take": "chunk"}}, [(0, 2.4), (2.4, 4.8)]),
    ],
)
def test_each_clip_gets_a_row_with_its_own_vector(project, options, spans):
    exports = {"rows": {"kind": "parquet", "path": "rows", "per": "shot"}}
    encoders = {"colour": COLOUR | {"frames": {"every": 1}}}
    with_videos(
        project,
        {"a.mp4": three_scenes()},
        clips={"shot": options},
        exports=exports,
        video_embeddings=encoders,
    ).run()

    rows, frames = pq.read_table(project / "rows").to_pylist(), decoded(three_scenes())
    assert [(row["start"], row["end"]) for row in rows] == spans
    for row in rows:
        own = frames[round(10 * row["start"]) : round(10 * row["end"])]
        np.testing.assert_allclose(
            row["colour_shot"], unit(unit(np.array(list(map(colour_of, own)))).mean(0)), atol=1e-6
        )
        assert row["caption"] == "a film called a.mp4"


def test_filters_drop_single_clips_with_their_captions_and_exports_cut_the_rest(project, models):
    per_shot = {"per": "shot", "arrays": {"v.npy": "colour/shot", "t.npy": "t/told"}}
    with_videos(
        project,
        {"a.mp4": three_scenes(), "short.mp4": written(numbered(5))},
        clips={"shot": {"scenes": True, "min_seconds": 1}},
        generated_texts={"told": {"kind": "video_plugins:Brightness", "image": "shot"}},
        text_embeddings={"t": {"model": models.bert, "fields": "told"}},
        filters=[{"kind": "motion", "threshold": 0.002}],
        exports={
            "clips": {"kind": "webdataset", "path": "clips", **per_shot},
            "whole": {"kind": "webdataset", "path": "whole", "arrays": {"v.npy": "colour/shot"}},
            "rows": {"kind": "parquet", "path": "rows", "per": "shot"},
            "hub": {"kind": "huggingface", "path": "hub", "per": "shot"},
        },
    )
    assert project.plan()["columns"]["told/shot"]["computed"] == 2
    project.run()

    assert project.outcomes()["short.mp4"][1].startswith("no_clips")
    frames, data = decoded(three_scenes()), project.data()
    rows = pq.read_table(project / "rows").to_pylist()
    assert [(row["item"], row["start"]) for row in rows] == [(0, 0), (2, 5)]
    tars = tarfile_members(project / "clips/00000.tar")
    assert json.loads((project / "clips/sizes.json").read_text()) == {"00000.tar": 2}
    hub = pq.read_table(project / "hub/data").to_pylist()
    for row, published in zip(rows, hub, strict=True):
        own, name = (
            frames[int(10 * row["start"]) : int(10 * row["end"])],
            f"a%2Emp4_{row['item']:05d}",
        )
        shown = [own[n] for n in (2, 7, 12, 17)]
        assert row["told"] == f"Describe this video in one sentence. {round(np.mean(shown))}"
        assert row["motion"] > 0.002
        assert np.abs(np.array(decoded(tars[f"{name}.mp4"]), int) - own).mean() < 3.5
        assert published["shot"]["bytes"] == tars[f"{name}.mp4"]
        assert tars[f"{name}.told.txt"].decode() == row["told"]
        assert json.loads(tars[f"{name}.json"])["end"] == row["end"]
        np.testing.assert_array_equal(
            np.load(io.BytesIO(tars[f"{name}.v.npy"])), row["colour_shot"]
        )
        np.testing.assert_array_equal(np.load(io.BytesIO(tars[f"{name}.t.npy"])), row["t_told"])
    whole = read_tars(project / "whole")["a.mp4"]
    assert whole["mp4"] == three_scenes()
    np.testing.assert_array_equal(whole["v.1.npy"], data.get("a.mp4", "colour/shot", item=2))
    dataset = data.torch(["video", "shot", "told"], captions="random", frames={"count": 2})
    for element in (dataset[0] for _ in range(6)):
        start = int(10 * next(row["start"] for row in rows if row["told"] == element["told"]))
        np.testing.assert_array_equal(
            element["shot"].permute(0, 2, 3, 1), [frames[start + 5], frames[start + 15]]
        )
        np.testing.assert_array_equal(
            element["video"].permute(0, 2, 3, 1), [frames[17], frames[52]]
        )
    assert data.search(vector=rows[1]["colour_shot"], column="colour/shot").iloc[0].start == 5
    assert project.cli("tag", "first").status == 0
    project.configure(clips={"shot": {"seconds": 1}}).run()
    assert project.cli("export", "--version", "first", "--to", "again").status == 0
    assert tarfile_members(project / "again/clips/00000.tar") == tars


def tarfile_members(path):
    import tarfile

    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def test_video_size_spares_the_model_the_videos_and_clips_that_it_drops(project):
    videos = {
        "good.mp4": three_scenes(),
        "small.mp4": written(numbered(40, (32, 32))),
        "short.mp4": written(numbered(8)),
        "fast.mp4": written(numbered(60), rate=50),
    }
    gates = [
        {"kind": "video_size", "min_side": 48, "min_seconds": 1, "max_fps": 30},
        {"kind": "video_size", "name": "long", "field": "shot", "min_seconds": 3},
    ]
    result = with_videos(project, videos, filters=gates, clips=SCENES).run()

    assert computed(result) == {"colour/shot": 1}
    assert {key: reason for key, (_, reason) in project.outcomes().items()} == {
        "good.mp4": "",
        "small.mp4": "video_size: 32x32 is under min_side",
        "short.mp4": "video_size: 0.8 s is under min_seconds",
        "fast.mp4": "video_size: 50 fps is over max_fps",
    }
    with pytest.raises(KeyError, match=r"It has the item\(s\) 1"):
        project.data().get("good.mp4", "colour/shot")


def test_motion_is_the_mean_change_in_a_quarter_of_a_second(project):
    videos = {"ramp.mp4": written(numbered(24), rate=8), "still.mp4": written([grey(9)] * 24)}
    with_videos(project, videos, filters=[{"kind": "motion", "threshold": 0.001}]).run()

    table = project.data().table().set_index("key")
    np.testing.assert_allclose(table.motion, [8 / 255, 0], atol=1e-3)
    assert table.status.tolist() == ["kept", "filtered"]


def test_similarity_scores_each_clip_by_its_best_caption(project, models):
    similarity = {
        "kind": "caption_similarity",
        "image": "v/shot",
        "text": "t/caption",
        "threshold": -1,
    }
    encoders = {
        "text_embeddings": {"t": {"model": models.clip}},
        "video_embeddings": {"v": {"model": models.clip}},
    }
    exports = {"rows": {"kind": "parquet", "path": "rows", "per": "shot"}}
    with_videos(
        project,
        {"a.mp4": three_scenes()},
        clips=SCENES,
        filters=[similarity],
        exports=exports,
        **encoders,
    ).run()
    rows = pq.read_table(project / "rows").to_pandas()
    cosines = np.stack(rows.v_shot) @ unit(rows.t_caption[0])
    np.testing.assert_allclose(rows.caption_similarity, cosines, atol=1e-6)

    project.configure(
        filters=[similarity | {"threshold": float(np.sort(cosines)[:2].mean())}]
    ).run()

    assert pq.read_table(project / "rows")["item"].to_pylist() == sorted(np.argsort(cosines)[1:])


def test_copies_are_dropped_and_a_takedown_erases_a_video_and_its_clips(project):
    red, blue = ([np.full((48, 64, 3), c, np.uint8)] * 20 for c in ((250, 0, 0), (0, 0, 250)))
    videos = {
        "a.mp4": film(),
        "b.mp4": film(),
        "red.mp4": written(red),
        "red2.mkv": written(red, "matroska"),
        "blue.mp4": written(blue),
    }
    project.write("banned/x.ts", written(blue, "mpegts"))
    near = {"column": "colour/video", "threshold": 0.999}
    filters = [{"kind": "duplicates", **near}, {"kind": "exclude", "images": "banned", **near}]
    encoders = {"colour": COLOUR | {"fields": ["video", "shot"]}}
    with_videos(
        project,
        videos,
        filters=filters,
        clips={"shot": {"seconds": 1}},
        video_embeddings=encoders,
        splits={"train": 0.5, "val": 0.5},
    ).run()

    kept = {key for key, (status, _) in project.outcomes().items() if status == "kept"}
    assert {key[0] for key in kept} == {"a", "r"}
    assert len(kept) == 2
    assert project.data().get("blue.mp4", "colour/shot", item=1).shape == (4,)
    assert project.cli("gc").status == project.cli("verify").status == 0
    assert not any(computed(project.run()).values())
    for column in ("colour/video", "colour/shot"):
        with pytest.raises(KeyError):
            project.data().get("blue.mp4", column)
    assert project.cli("report").status == 0
    assert '"images":["/9j/' in (project / "report.html").read_text()


def test_the_report_s_preview_is_a_strip_of_four_frames():
    from embedding_assets.core.options import Limits
    from embedding_assets.media import MEDIA

    strip = np.asarray(MEDIA["video"].preview(written(numbered(40)), Limits(), 224))

    np.testing.assert_allclose(strip[24::48, 32::64, 0].ravel(), [20, 60, 100, 140], atol=2)


def test_a_chat_model_is_shown_several_frames(project, models):
    import transformers

    from tests.captions import tiny

    folder = models.made_by(tiny.idefics)
    captioner = {"model": folder, "max_new_tokens": 6, "frames": {"count": 2}, "prompt": "Say."}
    with_videos(project, {"a.mp4": film()}, generated_texts={"told": captioner}).run()

    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor.do_image_splitting = False
    shown = [{"type": "image", "image": Image.fromarray(decoded(film())[n])} for n in (10, 30)]
    chat = [{"role": "user", "content": [*shown, {"type": "text", "text": "Say."}]}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert project.data().table().told[0] == processor.decode(new, skip_special_tokens=True).strip()


@pytest.mark.parametrize("layout", ["folder", "table", "tars"])
def test_init_recognises_videos(project, layout):
    files = {
        "clips/a.mp4": film(),
        "clips/a.txt": "one",
        "clips/b.mp4": film(2),
        "clips/b.txt": "two",
    }
    if layout == "tars":
        project.write("data/0.tar", tar_bytes(files))
    else:
        for name, content in files.items():
            project.write(f"data/{name}", content)
        project.write("data/list.csv", csv_text([{"id": n, "text": "a film"} for n in "ab"]))
    place = {"folder": "data/clips", "table": "data/list.csv", "tars": "data"}[layout]

    assert project.cli("init", place).status == 0

    import yaml

    project.spec = yaml.safe_load(project.file.read_text())
    assert list(project.spec["video_embeddings"]) == ["siglip_video"]
    with_videos(
        project,
        {},
        source=project.spec["source"],
        text_embeddings={},
        video_embeddings={"siglip_video": COLOUR},
    )
    assert project.run()["kept"] == 2
    assert {sample["mp4"] for sample in read_tars(project / "shards").values()} == {film(), film(2)}


def test_videos_are_downloaded_whole_though_images_would_be_shrunk(project):
    from tests.published.web import Web

    with Web() as web:
        urls = [web.serve("/a.mp4", film()), web.serve("/b.mp4", b"<html>")]
        project.write("list.csv", csv_text([{"url": url} for url in urls]))
        source = {"kind": "table", "path": "list.csv", "videos": {"video": "{url}"}}
        exports = {"tars": {"kind": "webdataset", "path": "tars"}}
        with_videos(
            project,
            {},
            source=source,
            download={"allow_private": True, "max_side": 16},
            exports=exports,
        ).run()

    assert [sample["mp4"] for sample in read_tars(project / "tars").values()] == [film()]
    assert project.outcomes()[urls[1]][1].startswith("not_a_video")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"clips": {"shot": {}}}, "set one of `scenes: true`"),
        ({"clips": {"shot": {"seconds": 1, "field": "caption"}}}, "unknown video field 'caption'"),
        (
            {"video_embeddings": {"v": COLOUR | {"frames": {"count": 2, "fps": 1}}}},
            "set one of `count`",
        ),
        ({"image_embeddings": {"v": COLOUR}}, "no image field to encode"),
        (
            {"clips": SCENES, "filters": [{"kind": "duplicates", "column": "colour/shot"}]},
            "one for each clip",
        ),
        (
            {"exports": {"t": {"kind": "webdataset", "path": "t", "per": "video"}}},
            "unknown field of clips",
        ),
    ],
)
def test_a_wrong_option_is_named(project, sections, message):
    with pytest.raises(PipelineError, match=message):
        with_videos(project, {}, **sections).graph()


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        (Frames, {"v/video", "video_motion/shot"}),
        (VIDEO_KINDS["transformers"], {"v/video"}),
        (Clips, set()),
        (FILTER_KINDS["motion"], set()),
        (FILTER_KINDS["video_size"], set()),
        (FILTER_KINDS["image_quality"], set()),
    ],
)
def test_raising_a_code_version_makes_its_dependants_stale(
    project, models, monkeypatch, kind, columns
):
    encoders = {"v": {"model": models.dino, "fields": "video"}}
    filters = [{"kind": "motion"}, {"kind": "video_size", "min_side": 1}]
    filters += [{"kind": "image_quality", "measure": "border"}] * (kind.__name__ == "ImageQuality")
    with_videos(
        project, {"a.mp4": film()}, clips=SCENES, video_embeddings=encoders, filters=filters
    ).run()
    monkeypatch.setattr(kind, "code_version", kind.code_version + 1)

    assert project.plan()["stale_shards"] == ["00000"]
    assert {name for name, count in computed(project.run()).items() if count} == columns


def test_quality_and_motion_are_measured_apart(project):
    frames = [np.full((48, 64, 3), 20 * n, np.uint8) for n in range(8)]
    filters = [{"kind": "motion"}, {"kind": "image_quality", "measure": "brightness"}]
    with_videos(project, {"a.mp4": written(frames, rate=4)}, filters=filters).run()
    [row] = project.data().table().itertuples()
    assert (row.motion, row.image_quality) == pytest.approx((20 / 255, 70 / 255), abs=0.01)


def test_videos_are_checked_again_after_a_library_has_changed(project, models, monkeypatch):
    from embedding_assets.stages import agreement

    with_videos(project, {"a.mp4": film()}, video_embeddings={"v": {"model": models.dino}}).run()
    others = agreement._installed() | {"torch": "99"}
    monkeypatch.setattr(agreement, "_installed", lambda: others)
    decodes = count_decodes(monkeypatch)

    assert computed(project.run()) == {"v/video": 0}
    assert decodes == [MIDDLES]


def test_a_video_encoder_is_an_asset_in_the_gpu_pool(project):
    from embedding_assets.orchestration.build import build_definitions

    with_videos(project, {"a.mp4": film()}, clips=SCENES, filters=[{"kind": "motion"}])
    assets = build_definitions(project.file).resolve_asset_graph()

    pools = {node.key.to_user_string(): node.pools for node in assets.asset_nodes}
    assert pools["photos/video_embeddings/colour"] == {"gpu"}
    assert not pools["photos/video_embeddings/video_motion"]
    assert project.cli("run", "--json").json()["kept"] == 1
