"""A generated text is a field like any other, and is generated only when it has to be."""

import shutil

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

import embedding_assets
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.shard import Shard
from tests.captions.album import TEXTS, ask, texts
from tests.kit.data import csv_text, jpeg, read_tars
from tests.kit.project import computed


def work(project):
    """The captions and vectors that a run computes, which a plan must have foretold."""
    planned, done = computed(project.plan()), computed(project.run())
    assert planned["auto/image"] == done["auto/image"]
    assert planned["bytes/auto"] >= done["bytes/auto"]
    assert done["auto/image"] or planned == done
    return done["auto/image"], done["bytes/auto"]


def exported(project):
    rows = pq.read_table(project / "table").to_pylist()
    for row in rows:
        assert bytes(map(int, row["v"])).decode().strip() == row["auto"]
    return {row["key"].removesuffix(".jpg"): row["auto"] for row in rows}


def test_each_change_costs_only_the_texts_that_it_touches(album):
    assert work(album) == (5, 5)
    assert exported(album) == texts(album) == TEXTS
    assert work(album) == (0, 0)

    album.write("images/f.jpg", jpeg(9, (25, 30)))
    assert work(album) == (1, 1)
    album.write("images/a.jpg", jpeg(10, (20, 30)))
    assert work(album) == (1, 0)
    shutil.copy(album / "images/c.jpg", album / "images/g.jpg")
    assert work(album) == (0, 0)

    plan = ask(album, prompt="broad").plan()["columns"]
    assert plan["auto/image"]["why"] == "6 under a changed model or option"
    assert plan["bytes/auto"]["why"] == "6 if the generated texts are new"
    assert work(album) == (6, 2)
    assert exported(album)["g"] == "40 by 30 broad"
    assert work(ask(album, prompt="wide")) == (0, 0)
    assert exported(album)["g"] == TEXTS["c"]


def test_the_users_caption_wins_and_costs_no_generation(album):
    album.write("images/b.txt", "my own")
    assert work(album) == (4, 5)
    assert texts(album, "caption") == dict.fromkeys(TEXTS, "") | {"b": "my own"}
    album.write("images/c.txt", "mine too")
    assert work(album) == (0, 1)
    assert exported(album) == TEXTS | {"b": "my own", "c": "mine too"}
    (album / "images/c.txt").unlink()
    assert work(album) == (0, 0)

    assert work(ask(album, fallback_for=None)) == (1, 1)
    assert texts(album) == TEXTS


def test_without_a_fallback_a_blank_caption_matters_only_if_the_file_names_it(album):
    ask(album, fallback_for=None).configure(exports={})
    assert album.run()["kept"] == 5
    album.spec["text_embeddings"]["bytes"]["fields"] = ["caption", "auto"]
    album.write("images/f.jpg", jpeg(9))
    result = album.configure().run()
    assert result["reasons"] == {"no_text": 6}
    assert computed(result)["auto/image"] == 0
    assert "`fallback_for: caption`" in result["warnings"][0]


def as_table(album, rows):
    album.write("rows.csv", csv_text(rows))
    fields = {"images": {"image": "images/{id}.jpg"}, "texts": {"caption": "alt", "title": "name"}}
    album.spec["text_embeddings"]["bytes"]["fields"] = "auto"
    return album.configure(source={"kind": "table", "path": "rows.csv", "key": "id", **fields})


def test_an_edit_of_a_quoted_cell_regenerates_that_row_alone(album):
    rows = [{"id": key, "alt": "", "name": "", "place": key * 2, "year": 1} for key in "bce"]
    assert work(ask(as_table(album, rows), prompt="{{{place}}}{title}")) == (3, 3)
    assert texts(album)["c"] == "40 by 30 {cc}"
    rows[1] |= {"place": "", "name": "T"}
    rows[2]["year"] = 2
    assert work(as_table(album, rows)) == (1, 1)
    assert exported(album) == {"b": "21 by 30", "c": "40 by 30 {}T", "e": "50 by 30 {ee}"}

    ask(album, prompt="{plaec}")
    with pytest.warns(UserWarning, match="has changed since"):
        assert texts(album)["e"] == "50 by 30 {ee}"
    with pytest.raises(EmbeddingAssetsError, match=r"auto.prompt: unknown source column 'plaec'"):
        album.run()


def test_a_fallback_for_another_field_is_followed_though_nothing_is_generated(album):
    as_table(album, [{"id": "a", "alt": "one", "name": "two"}]).run()
    ask(album, fallback_for="title").run()
    assert exported(album) == {"a": "two"}


def test_a_sample_with_no_text_to_show_has_a_reason(album):
    album.write("images/x.jpg", jpeg(7, (13, 30)))
    album.write("images/y.jpg", jpeg(8, (14, 30)))
    album.write("images/z.jpg", b"no image")
    assert album.run()["kept"] == 5
    outcomes = album.outcomes()
    assert outcomes["x.jpg"] == ("failed", "encoder_error: ValueError: unlucky")
    assert outcomes["y.jpg"] == ("filtered", "no_text")
    assert outcomes["z.jpg"][0] == "failed"
    album.write("images/x.txt", "my own")
    assert album.run()["kept"] == 6


def test_gates_spare_the_captioner_unless_they_read_its_text(album):
    gates = [{"kind": "text_length", "field": "auto", "min": 9}, {"kind": "image_size"}]
    gates[1] |= {"min_side": 22}
    assert computed(album.configure(filters=gates).plan())["bytes/auto"] == 5
    assert computed(album.run()) == {"auto/image": 3, "bytes/auto": 2}
    assert exported(album) == {key: TEXTS[key] for key in "ce"}
    assert album.outcomes()["a.jpg"][1].startswith("image_size")
    assert album.outcomes()["d.jpg"] == ("filtered", "text_length: 8 characters")


def test_versions_keep_their_texts_through_gc(album):
    album.write("images/b.txt", "my own")
    album.run()
    assert album.cli("tag", "pipeline.yaml", "first").status == 0
    ask(album, prompt="broad").run()
    ask(album, prompt="long").run()
    assert album.cli("gc", "pipeline.yaml").status == 0
    assert len(list(album.root.glob("store/embeddings/auto/image/*/"))) == 2
    assert album.cli("verify", "pipeline.yaml").status == 0
    assert work(album) == (0, 0)

    first = embedding_assets.open_dataset(album.file, version="first")
    assert first.table()["auto"].tolist() == list((TEXTS | {"b": "my own"}).values())
    assert [sample["auto"] for sample in first.torch(["auto"])] == first.table()["auto"].tolist()
    for data, wide in ((first, "wide"), (album.data(), "long")):
        rows = [
            bytes(map(int, s["bytes/auto"])).decode().strip() for s in data.torch(["bytes/auto"])
        ]
        assert rows[1:3] == ["my own", f"40 by 30 {wide}"]
    diff = album.cli("diff", "pipeline.yaml", "first").out
    assert 'new auto; generated_texts.auto.prompt: "wide" -> "long"' in diff
    assert "2 changed" in diff
    assert "from sizes:Sizes, asked 'long'" in album.cli("why", "pipeline.yaml", "c.jpg").out
    assert "asked" not in album.cli("why", "pipeline.yaml", "b.jpg").out
    album.configure(filters=[{"kind": "text_length", "field": "auto", "max": 10}]).run()
    assert album.cli("report", "pipeline.yaml").status == 0
    assert "50 by 30 long" in next(album.root.glob("*.html")).read_text()


def test_a_lost_segment_is_found_and_generated_again(album):
    album.run()
    next(album.root.glob("store/embeddings/auto/image/*/00001-*.h5")).unlink()
    assert album.cli("verify", "pipeline.yaml").status == 1
    assert work(album) == (2, 0)
    assert exported(album) == TEXTS


@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_texts_ahead_of_the_filters_are_not_read_as_kept(album):
    album.run()
    with ask(album, prompt="broad").graph() as graph:
        stage = graph.captioners["auto"]
        graph.store.open()
        stage.build(Shard("00000", graph.dataset), "some inputs", BuildStats())
    assert set(album.data().table()["status"]) == {"pending"}
    with pytest.raises(EmbeddingAssetsError, match="not up to date"):
        album.data().torch(["auto"])


@pytest.mark.parametrize("prompt", ["wide", "{key}"])
def test_gc_erases_an_excluded_samples_text(album, prompt):
    ask(album, prompt=prompt).run()
    album.cli("tag", "pipeline.yaml", "first")
    album.write("out.txt", "c.jpg")
    album.configure(filters=[{"kind": "exclude", "keys": "out.txt"}]).run()
    assert album.cli("gc", "pipeline.yaml").status == 0
    stored = b""
    for path in album.root.glob("store/embeddings/auto/**/*.h5"):
        with h5py.File(path) as file:
            stored += file["text/values"][()].tobytes()
    assert b"50 by 30" in stored
    assert b"40 by 30" not in stored

    album.write("images/a.txt", "my own")
    assert work(album) == (0, 1)
    assert album.outcomes()["c.jpg"][1].startswith("exclude")
    album.write("out.txt", "")
    assert work(album) == (1, 1)


def test_a_tars_txt_is_the_caption_or_its_fallback(album):
    album.write("images/b.txt", "my own")
    album.configure(exports={"tars": {"kind": "webdataset", "path": "tars"}}).run()
    found = {key[0]: (s["txt"], s["auto.txt"]) for key, s in read_tars(album / "tars").items()}
    assert found == {k: (t.encode(),) * 2 for k, t in (TEXTS | {"b": "my own"}).items()}


@pytest.mark.parametrize(
    "entry",
    [
        {"kind": "text_length", "min": 3},
        {"kind": "text_length", "min": 3, "field": "auto"},
        {"kind": "linear_head", "column": "bytes/auto", "path": "h.safetensors", "threshold": 33},
    ],
)
def test_a_filter_drops_an_own_caption_from_the_field_and_from_its_fallback(album, entry):
    album.write("images/b.txt", "no\nmy own")
    album.write("images/c.txt", "no")
    fourth_letter = {"weight": np.eye(32)[[3]], "bias": np.zeros(1)}
    save_file(fourth_letter, album / "h.safetensors")
    album.spec["source"]["caption_lines"] = "each"
    album.spec["generated_texts"]["second"] = dict(album.spec["generated_texts"]["auto"])
    album.spec["exports"] |= {
        "tars": {"kind": "webdataset", "path": "tars"},
        "each": {"kind": "sample_h5", "path": "each/{key}.h5", "arrays": {"v": "bytes/auto"}},
    }
    album.configure(filters=[entry]).run()
    assert (exported(album)["b"], album.outcomes()["c.jpg"][0]) == ("my own", "filtered")
    [sample] = (s for key, s in read_tars(album / "tars").items() if key[0] == "b")
    assert sample["txt"] == sample["auto.txt"] == b"my own"
    with h5py.File(album / "each/b.jpg.h5") as file:
        assert list(filter(None, file["text"])) == [b"my own"]
        assert set(file) == {"text", "v_0"}
        assert bytes(map(int, file["v_0"][0])).strip() == b"my own"


def test_a_diff_calls_no_text_new_that_a_gate_only_held_back(album):
    album.run()
    for filters, kind in (([{"kind": "image_size", "min_side": 21}], "removed"), ([], "added")):
        album.configure(filters=filters).run()
        diff = album.cli("diff", "pipeline.yaml", "--json").json()
        assert diff[kind] == ["a.jpg"]
        assert "new auto" not in diff["why"]["a.jpg"]


def test_it_is_an_asset_that_dagster_builds(album):
    from embedding_assets.orchestration.metadata import asset_metadata

    assert computed(album.cli("run", "pipeline.yaml", "--json").json())["auto/image"] == 5
    with album.graph() as graph:
        lineage = asset_metadata(graph, graph.encoders["bytes"])["dagster/column_lineage"]
    [parent] = lineage.deps_by_column["auto"]
    assert (parent.asset_key.path, parent.column_name) == (
        ["photos", "generated_texts", "auto"],
        "auto",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallback_for": "captoin"}, "unknown text field 'captoin'"),
        ({"image": "photo"}, "unknown image field 'photo'"),
        ({"prompt": "as {"}, "stray brace"),
        ({"prompt": "{auto}"}, "is a generated text"),
        ({"only": "kept"}, "unknown key 'only'"),
        ({"max_new_tokens": 5}, "unknown key 'max_new_tokens'"),
    ],
)
def test_a_wrong_option_is_refused(album, options, message):
    assert message in ask(album, **options).cli("plan", "pipeline.yaml").err


def test_a_name_that_the_source_has_is_refused_with_the_remedy(album):
    album.configure(generated_texts={"caption": {"model": "any"}})
    assert "set `fallback_for: caption`" in album.cli("plan", "pipeline.yaml").err


def test_a_plugin_that_gives_no_list_of_texts_stops_the_run(album):
    module = (album / "sizes.py").read_text().partition("        if any")[0]
    album.write("sizes.py", module + "        return 'abc'\n")
    with pytest.raises(EmbeddingAssetsError, match="a list with a string for each"):
        album.run()
