"""The promises to users, held against what commit e4234c5 wrote into `format1_tagged/`.

That folder has downloads, generated texts, two tags, erased samples and a Dagster home. It is never
made again. The host that served its images is gone, so any new download would fail a sample.
"""

import json
import re
import tarfile
from importlib import metadata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from tests.kit.dagster import History
from tests.kit.data import csv_text
from tests.kit.project import Project, computed
from tests.released.fixture import needs_the_extras
from tests.released.test_release import assert_holds_what_was_released, written_files

PYARROW = "27.0.0"
"""A Parquet file names the release that wrote it, so only this one gives the same bytes."""
HAS_ITS_LIBRARIES = all(
    metadata.version(name).partition("+")[0] == used
    for name, used in {"torch": "2.14.1", "transformers": "5.27.1", "tokenizers": "0.23.3"}.items()
)
WITH_ERASED_ROWS = {"00000", "00002"}
"""Of `links`, whose shards are built in any order, so either may be among the first checked."""


@pytest.fixture
def tagged(release):
    return Project(release / "tagged")


@pytest.mark.parametrize("name", [pytest.param("links", marks=needs_the_extras), "texts"])
def test_the_store_opens_whole_and_a_run_changes_only_what_leaked(tagged, name):
    file, before = f"{name}.yaml", written_files(tagged)
    history = tagged.cli("history", file, "--json").json()
    assert_holds_what_was_released(tagged, name)
    assert tagged.cli("verify", file).status == 0
    assert not any(computed(tagged.cli("plan", file, "--json").json()).values())

    assert not any(computed(tagged.cli("run", file, "--json").json()).values())

    after = written_files(tagged)
    changed = [path for path in before | after if before.get(path) != after.get(path)]
    # The Hugging Face export loses its unlisted columns, and hashed splits gain a filter.
    allowed = r"out/hub/|stores/links/(ledgers/huggingface|selection/)"
    # Under other libraries, rows are checked and their receipts written again. Where rows have been
    # erased, that gives a receipt a new id.
    for shard in () if HAS_ITS_LIBRARIES else WITH_ERASED_ROWS:
        allowed += rf"|stores/links/embeddings/.*/{shard}(/\w+)?\.parquet"
    assert [path for path in changed if not re.match(allowed, path)] == []
    now = tagged.cli("history", file, "--json").json()["versions"]
    assert now[: len(history["versions"])] == history["versions"]
    assert not any(
        n for version in now[len(history["versions"]) :] for n in version["changes"].values()
    )
    assert tagged.cli("gc", file).status == 0
    assert tagged.cli("verify", file).status == 0
    assert_holds_what_was_released(tagged, name, erased=("caption", "described"))


@pytest.mark.parametrize("version", ["links first", "links second", "texts first"])
def test_a_tag_is_exported_byte_for_byte_after_a_run_and_gc(tagged, version):
    name, tag = version.split()
    for command in ("run", "gc"):
        assert tagged.cli(command, f"{name}.yaml").status == 0

    assert tagged.cli("export", f"{name}.yaml", "--version", tag, "--to", "again").status == 0

    expected = json.loads((tagged / "expected/tags.json").read_text())[version]
    files = (path for path in (tagged / "again").rglob("*") if path.is_file())
    found = {path.relative_to(tagged / "again").as_posix(): path for path in files}
    assert found.keys() == expected.keys()
    for path, digest in expected.items():
        if path.startswith("hub/data"):  # It was the release's fault to publish every column.
            assert "label" not in pq.read_schema(found[path]).names
        elif path.startswith("hub/"):
            assert "models/" not in found[path].read_text()
        elif pa.__version__ == PYARROW or not path.endswith(".parquet"):
            assert xxhash.xxh3_128_hexdigest(found[path].read_bytes()) == digest, path


@needs_the_extras
def test_the_dagster_home_goes_on_and_shows_every_shard_as_fresh(tagged):
    with tarfile.open(tagged / "dagster_home.tar.gz") as tar:
        tar.extractall(tagged.root, filter="data")
    (tagged / "links.yaml").rename(tagged.file)
    tagged.spec["name"] = "links"
    history = History(tagged, tagged / "dagster_home")
    encoders = "generated_texts/described", "text_embeddings/clip_text"
    before = [history.versions(asset) for asset in encoders]

    assert tagged.cli("run", "pipeline.yaml").status == 0

    with history.instance:
        for asset, versions in zip(encoders, before, strict=True):
            changed = {
                shard for shard, now in history.versions(asset).items() if now != versions[shard]
            }
            assert changed <= (set() if HAS_ITS_LIBRARIES else WITH_ERASED_ROWS)
        for asset in ("raw_manifest", "preprocessed_hdf5", *encoders, "tars", "dataset"):
            assert history.unsynced(asset) == []


def test_new_rows_fill_shards_of_the_size_that_the_store_began_with(tagged):
    tagged.write("texts.csv", csv_text([{"id": n, "text": f"text {n % 700}"} for n in range(2100)]))

    assert computed(tagged.cli("run", "texts.yaml", "--json").json()) == {"length/text": 0}

    files = sorted((tagged / "out/texts").iterdir())
    assert [pq.read_metadata(file).num_rows for file in files] == [1000, 1000, 100]
