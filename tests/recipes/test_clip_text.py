"""clip_text: Stable Diffusion prompt embeddings, in a file per video that other tools share."""

import os

import h5py
import numpy as np
import pytest

from embedding_assets import load_encoder
from embedding_assets.core.errors import PipelineError
from tests.encoders import tiny
from tests.encoders.plain import assert_close, prompt_states
from tests.kit.data import csv_text
from tests.kit.models import WIDTH
from tests.recipes.start import changed, run, stamps, start

NAME = "CompVis_stable-diffusion-v1-4_CLIPEncoderLayer_last_hidden_state_0"
VIDEOS = {
    "000001_000050/31353427": "A cat, on a café table",
    "000001_000050/0042": "Waves",
    "000051_000100/7": "far more than 77 tokens " * 9,
}
FIRST = "embeddings/000001_000050/31353427.h5py"


def write_table(project, videos):
    rows = [
        {"videoid": path.split("/")[1], "page_dir": path.split("/")[0], "name": name}
        for path, name in videos.items()
    ]
    project.write("webvid.csv", csv_text(rows))


@pytest.fixture
def repository(models):
    return models.made_by(tiny.stable_diffusion)


@pytest.fixture
def webvid(project, repository):
    write_table(project, VIDEOS)
    return start(project, "clip_text", "webvid.csv", clip=repository)


def add_theirs(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        file.create_dataset("vae/frames", data=np.arange(600).reshape(6, 100), compression="gzip")
        file["vae/frames"].attrs["fps"] = 24
        file.attrs["tool"] = "another"


def assert_has_theirs(path, *ours):
    with h5py.File(path) as file:
        assert set(file) == {"vae", *ours}
        np.testing.assert_array_equal(file["vae/frames"], np.arange(600).reshape(6, 100))
        assert (file["vae/frames"].attrs["fps"], file.attrs["tool"]) == (24, "another")


def assert_has_ours(path, repository, text):
    with h5py.File(path) as file:
        assert (file[NAME].dtype, file[NAME].shape) == (np.float16, (1, 77, WIDTH))
        assert_close(file[NAME][()], prompt_states(repository, [text]).astype(np.float16), 1e-3)
        assert h5py.check_string_dtype(file["tag"].dtype) == ("utf-8", None)
        assert file["tag"].asstr()[()].tolist() == [text] + [""] * 19


def test_each_video_gets_a_file_of_all_77_unmasked_rows(webvid, repository):
    assert run(webvid)["kept"] == 3

    assert set(stamps(webvid / "embeddings")) == {f"{path}.h5py" for path in VIDEOS}
    for path, text in VIDEOS.items():
        assert_has_ours(webvid / f"embeddings/{path}.h5py", repository, text)

    webvid.spec["exports"]["sample_h5"]["dtype"] = "float32"
    webvid.configure().run()
    expected = prompt_states(repository, list(VIDEOS.values()))
    assert not np.allclose(expected, prompt_states(repository, list(VIDEOS.values()), True), 1e-2)
    for path, states in zip(VIDEOS, expected, strict=True):
        with h5py.File(webvid / f"embeddings/{path}.h5py") as file:
            assert set(file) == {NAME, "tag"}
            assert_close(file[NAME][()], states[None])


@pytest.mark.parametrize("theirs", ["before ours", "after ours"])
def test_other_tools_datasets_survive_a_rewrite_and_a_removal(webvid, repository, theirs):
    if theirs == "after ours":
        webvid.run()
    add_theirs(webvid / FIRST)
    webvid.run()
    before = stamps(webvid / "embeddings")

    write_table(webvid, VIDEOS | {"000001_000050/31353427": "A dog"})
    webvid.run()
    assert changed(before, stamps(webvid / "embeddings")) == {"000001_000050/31353427.h5py"}
    assert_has_theirs(webvid / FIRST, NAME, "tag")
    assert_has_ours(webvid / FIRST, repository, "A dog")

    write_table(webvid, dict(list(VIDEOS.items())[1:]))
    webvid.run()
    assert_has_theirs(webvid / FIRST)


def test_other_tools_datasets_survive_a_crash_in_the_rewrite(webvid, repository, monkeypatch):
    webvid.run()
    add_theirs(webvid / FIRST)
    original = (webvid / FIRST).read_bytes()
    write_table(webvid, VIDEOS | {"000001_000050/31353427": "A dog"})
    create = h5py.Group.create_dataset

    def crash_at_the_texts(group, name, *arguments, **options):
        if name == "tag":
            raise KeyboardInterrupt
        return create(group, name, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(h5py.Group, "create_dataset", crash_at_the_texts)
        with pytest.raises(KeyboardInterrupt):
            webvid.run()
    assert (webvid / FIRST).read_bytes() == original

    webvid.run()
    assert_has_theirs(webvid / FIRST, NAME, "tag")
    assert_has_ours(webvid / FIRST, repository, "A dog")
    assert sorted(os.listdir((webvid / FIRST).parent)) == ["0042.h5py", "31353427.h5py"]


def test_a_dataset_of_our_name_is_replaced_only_when_asked(webvid, repository):
    add_theirs(webvid / FIRST)
    with h5py.File(webvid / FIRST, "a") as file:
        file[NAME] = np.zeros(3)
    with pytest.raises(PipelineError, match="existing: replace"):
        webvid.run()

    webvid.spec["exports"]["sample_h5"]["existing"] = "replace"
    webvid.configure().run()
    assert_has_theirs(webvid / FIRST, NAME, "tag")
    assert_has_ours(webvid / FIRST, repository, "A cat, on a café table")


def test_a_renamed_entry_replaces_the_old_dataset_and_indexes_count_the_texts(webvid, repository):
    webvid.run()
    add_theirs(webvid / FIRST)
    webvid.spec["source"]["texts"] = {"caption": ["name", "videoid"]}
    webvid.spec["exports"]["sample_h5"] |= {"arrays": {"sd": "clip/caption"}, "dtype": "float32"}
    webvid.configure().run()

    assert_has_theirs(webvid / FIRST, "sd_0", "sd_1", "tag")
    texts = ["A cat, on a café table", "31353427"]
    with h5py.File(webvid / FIRST) as file:
        assert file["tag"].asstr()[:3].tolist() == [*texts, ""]
        assert_close(np.concatenate([file["sd_0"], file["sd_1"]]), prompt_states(repository, texts))


def test_a_row_whose_path_leaves_the_folder_fails_alone(webvid):
    write_table(webvid, VIDEOS | {"../8": "outside"})
    assert webvid.run()["kept"] == 3
    assert webvid.outcomes()["8"][1].startswith("bad_path")
    assert not (webvid / "8.h5py").exists()


def test_load_encoder_gives_the_stored_arrays_and_the_empty_negative_prompt(webvid, repository):
    webvid.run()
    before = stamps(webvid.root)

    for encoder in (
        load_encoder(webvid.file, "clip"),
        load_encoder("clip_text", "clip", model=repository),
    ):
        states = encoder.encode("Waves")["hidden_state"]
        assert_close(states, webvid.data().get("0042", "clip/caption")[None], 1e-6)
        assert_close(encoder.encode("")["hidden_state"], prompt_states(repository, [""]))
    assert stamps(webvid.root) == before
