"""Choosing a subset: rankings, quotas, examples, clusters, diversity and the user's own lists."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageFilter, ImageOps

from embedding_assets.core.errors import PipelineError
from embedding_assets.filters import FILTER_KINDS, spread
from tests.kit.data import encoded, jpeg, picture, read_tars
from tests.kit.project import computed
from tests.retrieval.kit import parquet_rows
from tests.test_code_versions import run

SIZES = 200, 40, 30, 20, 10


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def blobs(sizes=SIZES, outliers=0):
    """Rows in groups that lie far apart. An outlier is in group -1, and is near nothing."""
    random = np.random.default_rng(0)
    groups = random.permutation([*np.repeat(np.arange(len(sizes)), sizes), *[-1] * outliers])
    centres, noise = np.eye(32)[groups], unit(random.normal(size=(len(groups), 32)))
    vectors = np.where(groups[:, None] < 0, noise, centres + 0.25 * noise).astype(np.float32)
    return [
        {"id": f"k{n:04d}", "text": f"t{n}", "group": int(g), "stars": n * 37 % 101, "vector": v}
        for n, (g, v) in enumerate(zip(groups, vectors, strict=True))
    ]


def use(project, rows, *filters, **sections):
    pq.write_table(pa.Table.from_pylist(rows), project / "rows.parquet")
    return project.configure(
        source={"kind": "table", "path": "rows.parquet", "key": "id", "texts": {"text": "text"}},
        **{"shard_size": 110, **sections},
        text_embeddings={"v": {"kind": "precomputed", "column": "vector"}},
        filters=list(filters),
    )


def kept(project):
    project.run()
    return {key for key, (status, _) in project.outcomes().items() if status == "kept"}


def groups_of(keys, rows):
    return Counter(row["group"] for row in rows if row["id"] in keys)


def diverse(**options):
    return {"kind": "diverse", "column": "v/text", **options}


def clusters(count=5):
    return {"kind": "clusters", "column": "v/text", "count": count}


def best(rows, count):
    return {row["id"] for row in sorted(rows, key=lambda r: (-r["stars"], r["id"]))[:count]}


def test_top_fraction_ranks_by_a_source_column_in_all_or_in_each_group(project):
    rows, top = blobs(), {"kind": "top_fraction", "score": "stars"}
    assert kept(use(project, rows, top | {"count": 7})) == best(rows, 7)
    by_group = [[row for row in rows if row["group"] == group] for group in range(5)]
    expected = set().union(*(best(own, 15) for own in by_group))
    assert kept(use(project, rows, top | {"count": 15, "per": "group"})) == expected
    assert kept(use(project, rows, clusters(), top | {"count": 15, "per": "clusters"})) == expected
    tenths = set().union(*(best(own, len(own) // 10) for own in by_group))
    assert kept(use(project, rows, top | {"fraction": 0.1, "per": "group"})) == tenths


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"kind": "top_fraction", "score": "starz", "count": 1}, "starz"),
        ({"kind": "top_fraction", "score": "text", "count": 1}, "no sample has a number"),
        ({"kind": "top_fraction", "score": "stars"}, "either `count` or `fraction`"),
        (diverse(count=3, balance="grup"), "grup"),
        ({"kind": "resembles", "column": "v/text"}, "set `images`"),
        ({"kind": "resembles", "column": "v/text", "keys": "gone.txt"}, "no file"),
        ({"kind": "where", "column": "key", "in_file": "gone.txt"}, "no file"),
    ],
)
def test_a_filter_that_cannot_work_is_refused_with_its_cause(project, entry, message):
    with pytest.raises(PipelineError, match=message):
        use(project, blobs([5]), entry).run()


def test_clusters_are_the_groups_and_reach_tables_exports_and_splits(project):
    splits = {"train": 0.5, "val": 0.5, "by": "clusters"}
    exports = {"out": {"kind": "parquet", "path": "out"}}
    use(project, rows := blobs(), clusters(), splits=splits, exports=exports).run()
    table = (data := project.data()).table()
    found = dict(zip(table.key, table.clusters, strict=True))
    assert len({(row["group"], found[row["id"]]) for row in rows}) == len({*found.values()}) == 5
    assert set(table.status) == {"kept"}
    assert set(table.groupby("clusters").split.nunique()) == {1}
    assert set(table.split) == {"train", "val"}

    batches = data.batches(["clusters"], split="val").read_all()
    assert batches["clusters"].type == pa.int64()
    in_val = {key: found[key] for key in table.key[table.split == "val"]}
    assert dict(zip(*batches.to_pydict().values(), strict=True)) == in_val
    exported = parquet_rows(project / "out")
    assert {row["key"]: row["clusters"] for row in exported} == found
    assert {type(row["clusters"]) for row in exported} == {int}
    assert {row["key"] for row in exported if row["split"] == "val"} == in_val.keys()


@pytest.mark.parametrize("pool", [12_000, 100], ids=["at once", "region by region"])
def test_a_diverse_pick_covers_small_groups_and_passes_over_outliers(project, monkeypatch, pool):
    monkeypatch.setattr(spread, "_POOL", pool)
    monkeypatch.setattr(spread, "_CELL", 50)
    rows = blobs(outliers=12)
    found = groups_of(picked := kept(use(project, rows, diverse(count=20))), rows)
    assert len(picked) == 20
    assert found.keys() >= set(range(5))
    assert found[0] <= 11  # Its share would be 13.
    assert found[-1] <= 2


def test_why_names_the_nearest_pick_for_a_dropped_sample(project):
    picked = sorted(kept(use(project, rows := blobs(), diverse(fraction=0.05))))
    vectors = {row["id"]: unit(row["vector"]) for row in rows}
    assert len(picked) == 15
    for key, (_, reason) in project.outcomes().items():
        nearest = max(picked, key=lambda other, key=key: vectors[other] @ vectors[key])
        assert reason == ("" if key in picked else f"diverse: represented by {nearest}")
    assert f"represented by {nearest}" in project.cli("why", "pipeline.yaml", key).out


def test_a_pick_ignores_the_order_of_rows_and_outlasts_a_removal(project, tmp_path):
    filters = clusters(), diverse(count=30)
    picked = kept(use(project, rows := blobs(), *filters))
    other = use(type(project)(tmp_path / "other"), rows[::-1], *filters, shard_size=70)
    assert kept(other) == picked
    numbers = [p.data().table().set_index("key").clusters.to_dict() for p in (project, other)]
    assert numbers[0] == numbers[1]
    for gone in [row for row in rows if row["id"] not in picked][::60]:
        fewer = [row for row in rows if row is not gone]
        assert len(picked - kept(use(project, fewer, *filters))) <= 3


@pytest.mark.parametrize("by", ["group", "clusters"])
def test_balance_gives_equal_shares_and_hands_on_what_a_small_group_cannot_fill(project, by):
    picked = kept(use(project, rows := blobs(), clusters(), diverse(count=70, balance=by)))
    assert groups_of(picked, rows) == {0: 15, 1: 15, 2: 15, 3: 15, 4: 10}


@pytest.mark.parametrize("action", ["keep", "drop"])
def test_resembles_scores_by_the_nearest_listed_sample(project, action):
    rows = blobs()
    examples = [next(row for row in rows if row["group"] == group) for group in (1, 3)]
    project.write("like.txt", "".join(f"{row['id']}\r\n" for row in examples))
    entry = {"kind": "resembles", "column": "v/text", "keys": "like.txt", "action": action}
    alike = {row["id"] for row in rows if (row["group"] in (1, 3)) == (action == "keep")}
    assert kept(use(project, rows, entry | {"threshold": 0.6})) == alike
    cosines = (
        unit(np.stack([r["vector"] for r in rows]))
        @ unit(np.stack([r["vector"] for r in examples])).T
    )
    assert np.allclose(project.data().table().resembles, cosines.max(axis=1), atol=1e-6)

    project.write("like.txt", examples[0]["id"])
    assert groups_of(kept(project), rows)[3] == (0 if action == "keep" else 20)


def test_resembles_takes_a_folder_of_pictures_and_erases_nothing(photos):
    photos.write("like/a.jpg", jpeg(2))
    entry = {"kind": "resembles", "column": "dino/image", "images": "like", "threshold": 0.9999}
    assert kept(photos.configure(filters=[entry])) == {"0002"}
    photos.write("like/more/b.jpg", jpeg(5))
    assert kept(photos) == {"0002", "0005"}
    assert photos.cli("gc").status == 0
    assert not any(computed(photos.configure(filters=[]).run()).values())


def test_overrides_overrule_every_filter_but_exclude_and_move_no_other_sample(project):
    rows = blobs([12])
    rows[5] = rows[5] | {"text": rows[4]["text"]}
    project.write("gone.txt", "k0001")
    project.write("listed.txt", "".join(f"k{n:04d}\n" for n in range(1, 12)))
    filters = [
        {"kind": "exclude", "keys": "gone.txt"},
        {"kind": "where", "column": "key", "in_file": "listed.txt"},
        {"kind": "top_fraction", "score": "stars", "count": 4},
    ]
    before = kept(use(project, rows, *filters))
    assert before == best(rows[2:], 4) == {"k0002", "k0005", "k0008", "k0010"}

    project.write("keep.txt", "\ufeffk0000\r\nk0001\r\n k0003 \r\nnobody\r\n")
    project.write("drop.txt", "k0004\nk0008")
    exports = {"out": {"kind": "parquet", "path": "out"}}
    project.configure(overrides={"keep": "keep.txt", "drop": "drop.txt"}, exports=exports)
    warnings = " ".join(project.run()["warnings"])
    assert "'nobody'" in warnings
    assert "'k0001' cannot be kept" in warnings
    found = {row["key"]: row["v_text"] for row in parquet_rows(project / "out")}
    assert found.keys() == before - {"k0008"} | {"k0000", "k0003"}
    assert np.array_equal(found["k0000"], rows[0]["vector"])
    assert project.outcomes()["k0000"] == ("kept", "overrides: kept in spite of where")
    assert project.cli("report").status == project.cli("gc").status == 0

    project.write("drop.txt", "")
    assert not any(computed(project.run()).values())
    assert "k0008" in kept(project)
    project.write("drop.txt", "k0003")
    with pytest.raises(PipelineError, match="'k0003' is in both"):
        project.run()


def test_a_gate_spares_the_encoders_all_but_what_its_list_or_the_overrides_admit(photos):
    photos.write("ids.txt", "0001\n")
    photos.write("keep.txt", "")
    entry = {"kind": "where", "column": "id", "in_file": "ids.txt"}
    photos.configure(filters=[entry], overrides={"keep": "keep.txt"})
    assert computed(photos.run())["dino/image"] == 1
    photos.write("ids.txt", "0001\n0004\n0005\n")
    assert computed(photos.plan())["dino/image"] == computed(photos.run())["dino/image"] == 2
    photos.write("keep.txt", "0007\n")
    assert computed(photos.plan())["dino/image"] == computed(photos.run())["dino/image"] == 1
    assert read_tars(photos / "shards").keys() == {"0001", "0004", "0005", "0007"}


def textured(seed, side):
    cells = np.random.default_rng(seed).integers(0, 256, (32, 32), np.uint8)
    return Image.fromarray(cells).resize((side, side), Image.Resampling.NEAREST)


def quality(measure, **options):
    return {"kind": "image_quality", "name": measure, "measure": measure, **options}


def test_quality_equals_a_plain_computation_and_a_new_threshold_reads_no_image(
    project, monkeypatch
):
    sharp = textured(0, 256)
    images = {
        "sharp": sharp,
        "large": textured(0, 2048).resize((400, 400), Image.Resampling.LANCZOS),
        "larger": textured(0, 2048),
        "blurred": sharp.filter(ImageFilter.GaussianBlur(3)),
        "framed": ImageOps.expand(sharp.crop((0, 0, 256, 192)), (0, 32), 0),
    }
    for name, image in images.items():
        project.write(f"img/{name}.png", encoded(image, "PNG"))
    measures = "sharpness", "brightness", "contrast", "border"
    source = {"kind": "folder", "path": "img"}
    project.configure(source=source, filters=list(map(quality, measures))).run()
    table = project.data().table().set_index("key").rename(lambda key: key[:-4])
    for name in ("sharp", "blurred", "framed"):
        grey = np.asarray(images[name], float)
        laplacian = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
        expected = laplacian.var(), grey.mean() / 255, grey.std() / 255, 0.25 * (name == "framed")
        assert np.allclose(list(table.loc[name, list(measures)]), expected, rtol=1e-4)
    assert 0.9 < table.sharpness["larger"] / table.sharpness["large"] < 1.1

    monkeypatch.setattr(Image, "open", None)
    filters = [quality("sharpness", threshold=100), quality("border", threshold=0.1)]
    assert not any(computed(project.configure(filters=filters).run()).values())
    assert kept(project) == {"sharp.png", "large.png", "larger.png"}


def test_the_everyday_job_is_one_file_and_a_new_count_or_list_computes_nothing(project, models):
    for number in range(18):
        image = picture(number, (64, 64)) if number % 3 == 0 else textured(number, 256)
        project.write(
            f"img/{'cats' if number < 13 else 'dogs'}/{number}.png", encoded(image, "PNG")
        )
    project.write("keep.txt", "cats/0.png\n")
    pick = {"kind": "diverse", "column": "dino/image", "balance": "label"}
    project.configure(
        source={"kind": "folder", "path": "img"},
        image_embeddings={"dino": {"model": models.dino}},
        filters=[quality("sharpness", threshold=100), pick | {"count": 4}],
        overrides={"keep": "keep.txt"},
        exports={"hub": {"kind": "huggingface", "path": "hub"}},
    )
    assert Counter(key[:4] for key in kept(project)) == {"cats": 3, "dogs": 2}
    card = (project / "hub/README.md").read_text()
    assert '"measure": "sharpness"' in card
    assert '"balance": "label"' in card
    assert "keep.txt" not in card
    project.write("keep.txt", "dogs/15.png\n")
    project.configure(filters=[quality("sharpness", threshold=100), pick | {"count": 6}])
    assert not any(computed(project.run()).values())
    assert Counter(key[:4] for key in kept(project)) == {"cats": 3, "dogs": 4}
    assert {key for key in kept(project) if int(key[5:-4]) % 3 == 0} == {"dogs/15.png"}


@pytest.mark.parametrize(
    "entry",
    [clusters(), diverse(count=3), {"kind": "resembles", "column": "v/text", "keys": "like.txt"}],
)
def test_raising_a_code_version_decides_again_and_computes_nothing(project, monkeypatch, entry):
    project.write("like.txt", "k0000")
    use(project, blobs([9]), entry).run()
    kind = FILTER_KINDS[entry["kind"]]
    monkeypatch.setattr(kind, "code_version", kind.code_version + 1)
    stale, _, work = run(project)
    assert (stale, work.columns) == ({"dataset_selection"}, set())
