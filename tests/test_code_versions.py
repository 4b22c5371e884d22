"""Raising a kind's code version makes stale what depends on that kind, and nothing else."""

import pytest
import yaml

from embedding_assets.encoders import IMAGE_KINDS, TEXT_KINDS
from embedding_assets.execution.events import Outcome
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.exports import EXPORT_KINDS
from embedding_assets.filters import FILTER_KINDS
from embedding_assets.images.buckets import Buckets
from embedding_assets.images.transform import Transform
from embedding_assets.scan.scan import scan_source
from embedding_assets.sources import SOURCE_KINDS, hdf5, webdataset
from embedding_assets.stages.preprocess import PreprocessStage
from embedding_assets.stages.select import SelectStage
from embedding_assets.stages.select_dataset import DatasetSelectStage
from tests.released.fixture import needs_the_extras
from tests.retrieval.kit import RAISED

TEXTS = {"text_embeddings/clip_text", "text_embeddings/tokens"}
IMAGES = {"image_embeddings/clip_image", "image_embeddings/patches"}
EXPORTS = {"tars", "repacked", "vectors", "one_file", "per_sample"}
AFTER_SELECTION = {"dataset_selection", "image_embeddings/patches", *EXPORTS}
FROM_SELECTION = {"selection", *AFTER_SELECTION}
FROM_PREPROCESSING = {"preprocessed_hdf5", *TEXTS, *IMAGES, *FROM_SELECTION}
FROM_THE_VAE = {"image_embeddings/vae", "selection", "kohya_cache"}
TEXT_COLUMNS = {"clip_text/caption", "tokens/caption", "tokens/title"}
IMAGE_COLUMNS = {"clip_image/image", "patches/image"}
ALL = "every stage"

CASES = {
    SOURCE_KINDS["table"]: ("table", ALL, set()),
    SOURCE_KINDS["folder"]: ("folder", ALL, set()),
    SOURCE_KINDS["webdataset"]: ("tars", ALL, set()),
    SOURCE_KINDS["hdf5"]: ("hdf5", ALL, set()),
    PreprocessStage: ("table", FROM_PREPROCESSING, set()),
    Transform: ("table", FROM_PREPROCESSING, IMAGE_COLUMNS),
    Buckets: (
        "folder",
        {"preprocessed_hdf5", "text_embeddings/text", *FROM_THE_VAE},
        {"vae/image"},
    ),
    TEXT_KINDS["transformers"]: ("table", TEXTS | FROM_SELECTION, TEXT_COLUMNS),
    IMAGE_KINDS["transformers"]: ("table", IMAGES | FROM_SELECTION, IMAGE_COLUMNS),
    IMAGE_KINDS["vae"]: ("folder", FROM_THE_VAE, {"vae/image"}),
    FILTER_KINDS["image_size"]: ("table", TEXTS | IMAGES | FROM_SELECTION, set()),
    FILTER_KINDS["text_length"]: ("table", TEXTS | IMAGES | FROM_SELECTION, set()),
    FILTER_KINDS["where"]: ("table", TEXTS | IMAGES | FROM_SELECTION, set()),
    FILTER_KINDS["caption_similarity"]: ("table", FROM_SELECTION, set()),
    FILTER_KINDS["prompts"]: ("table", FROM_SELECTION, set()),
    FILTER_KINDS["linear_head"]: ("table", FROM_SELECTION, set()),
    SelectStage: ("table", FROM_SELECTION, set()),
    FILTER_KINDS["exclude"]: ("table", AFTER_SELECTION, set()),
    FILTER_KINDS["duplicates"]: ("table", AFTER_SELECTION, set()),
    FILTER_KINDS["top_fraction"]: ("table", AFTER_SELECTION, set()),
    DatasetSelectStage: ("table", AFTER_SELECTION, set()),
    EXPORT_KINDS["webdataset"]: ("table", {"tars", "repacked"}, set()),
    EXPORT_KINDS["parquet"]: ("table", {"vectors"}, set()),
    EXPORT_KINDS["huggingface"]: ("table", {"hub"}, set()),
    EXPORT_KINDS["embeddings_h5"]: ("table", {"one_file"}, set()),
    EXPORT_KINDS["sample_h5"]: ("table", {"per_sample"}, set()),
    EXPORT_KINDS["sample_arrays"]: ("table", {"npz"}, set()),
    EXPORT_KINDS["caption_files"]: ("folder", {"own"}, set()),
    EXPORT_KINDS["kohya_cache"]: ("folder", {"kohya_cache"}, set()),
}
"""The fixture's pipeline, the stages that go stale, and the columns that are computed again."""
ADDED = {
    EXPORT_KINDS["sample_arrays"]: (
        "exports",
        {"npz": {"kind": "sample_arrays", "path": "n/{key}.npz", "arrays": {"v": "tokens/title"}}},
    ),
    EXPORT_KINDS["caption_files"]: (
        "exports",
        {"own": {"kind": "caption_files", "text": "caption", "extension": "cap"}},
    ),
    EXPORT_KINDS["huggingface"]: ("exports", {"hub": {"kind": "huggingface", "path": "hub"}}),
    FILTER_KINDS["where"]: ("filters", [{"kind": "where", "column": "id", "not_equals": "x"}]),
    FILTER_KINDS["exclude"]: ("filters", [{"kind": "exclude", "keys": "no_keys.txt"}]),
}
"""For a kind that is newer than the fixture, a section of its pipeline file and what that gains."""
ELSEWHERE = [
    *(FILTER_KINDS[name] for name in ("motion", "video_size", "clusters", "diverse", "resembles")),
    *(EXPORT_KINDS[name] for name in ("musubi_cache", "csv")),
    FILTER_KINDS["image_quality"],
]
"""The kinds whose code versions are raised beside their other tests."""


class Work:
    def __init__(self):
        self.columns, self.writers = set(), set()

    def __call__(self, outcome):
        if isinstance(outcome, Outcome) and outcome.stats:
            self.columns |= {str(n) for n, rows in outcome.stats.rows.items() if rows.computed}
            self.writers |= {outcome.stage} if outcome.stats.done else set()


def run(project):
    """The stages that were stale after the scan, all the stages, and what was then done."""
    with project.graph() as graph:
        scheduler = Scheduler(graph, work := Work())
        scheduler.scan()
        state, names = scheduler.freshness, {stage.name for stage in graph.stages}
        stale = {
            s.name for s in graph.stages for p in graph.partitions(s) if not state.version(s, p)
        }
        scheduler.run()
        return stale, names, work


def use(release, name, section=None, added=None):
    (release / f"{name}.yaml").rename(release.file)
    if section:
        release.write("no_keys.txt", "")
        spec = release.spec = yaml.safe_load(release.file.read_text())
        own = spec[section]
        release.configure(**{section: own | added if isinstance(own, dict) else own + added})
    run(release)
    return release


def raise_version(monkeypatch, kind):
    monkeypatch.setattr(kind, "code_version", kind.code_version + 1)


def test_every_kind_has_a_case():
    tables = SOURCE_KINDS, TEXT_KINDS, IMAGE_KINDS, FILTER_KINDS, EXPORT_KINDS
    assert {kind for table in tables for kind in table.values()} <= {*CASES, *RAISED, *ELSEWHERE}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(k, marks=[needs_the_extras] * (case[0] == "folder"))
        for k, case in CASES.items()
    ],
    ids=lambda kind: f"{kind.__name__} of the released {CASES[kind][0]}",
)
def test_raising_a_code_version_makes_exactly_its_dependants_stale(release, monkeypatch, kind):
    name, expected, columns = CASES[kind]
    project = use(release, name, *ADDED.get(kind, ()))
    raise_version(monkeypatch, kind)
    stale, every_stage, work = run(project)
    assert stale == (every_stage if expected == ALL else expected)
    assert work.columns == columns
    if kind in EXPORT_KINDS.values():
        assert work.writers == expected
    assert run(project)[0] == set()


@pytest.mark.parametrize(
    ("name", "owner", "reader"),
    [("tars", webdataset, "_read_tar"), ("hdf5", hdf5, "open_source_file")],
)
def test_a_new_scan_reads_its_containers_again(release, monkeypatch, name, owner, reader):
    project, read, calls = use(release, name), getattr(owner, reader), []
    monkeypatch.setattr(owner, reader, lambda *given: calls.append(1) or read(*given))
    with project.graph() as graph:
        scan_source(graph.pipeline, graph.store)
        assert not calls
        raise_version(monkeypatch, type(graph.spec.source))
        scan_source(graph.pipeline, graph.store)
        assert calls
