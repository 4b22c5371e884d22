"""After `kill -9`, Ctrl-C or a full disk, one plain rerun gives what an undisturbed run gives."""

import json
import random
import re
import signal
from operator import attrgetter
from typing import NamedTuple

import pytest

from embedding_assets.store import tables
from tests.faults.outputs import Everything, copy_of, exported, results, strays
from tests.faults.processes import Run
from tests.kit.project import computed

pytestmark = pytest.mark.slow

MOMENT = attrgetter("moment")
STAGES = [
    "scan",
    "raw_manifest",
    "preprocessed_hdf5",
    "text_embeddings/bert",
    "image_embeddings/dino",
    "selection",
    *("tars", "vectors", "each", "kohya", "repacked", "one", "shuffled", "hub"),
]
MIXED = {"shuffle": True, "repack": 4}


class Scenario(NamedTuple):
    start: Everything
    steps: tuple
    """Of an undisturbed run."""
    expected: tuple
    to_compute: dict
    """Per shard, the texts that the run has to encode."""

    def point(self, seed, wanted):
        return random.Random(seed).choice(sorted(filter(wanted, self.steps), key=MOMENT))


def scenario_from(start, root, to_compute):
    undisturbed = copy_of(start, root)
    ending = Run(undisturbed).wait()
    assert ending.status == 0, ending.message
    assert {step.stage for step in ending.steps} == set(STAGES)
    return Scenario(start, ending.steps, results(undisturbed), to_compute), undisturbed


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory, models):
    root = tmp_path_factory.mktemp("crashes")
    start = Everything(root / "a", models)
    start.spec["exports"] |= {
        "shuffled": {"kind": "webdataset", "path": "out/shuffled", **MIXED},
        "hub": {"kind": "huggingface", "path": "out/hub", "arrays": {"v": "dino/image"}, **MIXED},
    }
    first, built = scenario_from(start.configure(), root / "b", {"00000": 3, "00001": 3})
    built.edit()
    return {"first": first, "update": scenario_from(built, root / "c", {"00000": 1, "00002": 2})[0]}


def assert_no_half_file(project, scenario):
    before, after = exported(scenario.start), scenario.expected[0]
    for name, data in exported(project).items():
        if name.endswith("sizes.json"):
            assert isinstance(json.loads(data), dict)
        elif data is not None and not name.rpartition("/")[2].startswith("."):
            assert data in (before.get(name), after.get(name)), name
    for path in project.graph().store.own_files():
        assert path.name.endswith(".h5") or tables.is_intact(path)


def assert_recovers(project, scenario, at, through_dagster=False):
    assert_no_half_file(project, scenario)
    result = (
        project.cli("run", "pipeline.yaml", "--json").json() if through_dagster else project.run()
    )
    assert results(project) == scenario.expected
    assert strays(project) == []
    # A shard that had reached the filters is not encoded again. Others may have been under way.
    encoded = at.stage in STAGES[STAGES.index("selection") :]
    unfinished = sum(
        n for shard, n in scenario.to_compute.items() if not (encoded and shard == at.unit)
    )
    assert max(computed(result).values()) <= (0 if at.unit == "all" else unfinished)
    assert project.cli("verify", "pipeline.yaml").status == 0


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("name", "actions"),
    [("first", "write"), ("first", "rename renamed"), ("update", "write rename renamed")],
)
def test_a_kill_in_any_stage(scenarios, tmp_path, name, actions, stage):
    scenario = scenarios[name]
    at = scenario.point(stage, lambda s: s.stage == stage and s.action in actions.split())
    project = copy_of(scenario.start, tmp_path / "p")
    assert Run(project, None, signal.SIGKILL, at).wait().status == -signal.SIGKILL
    assert_recovers(project, scenario, at)


@pytest.mark.parametrize("stage", ["each", "kohya"])
def test_a_kill_while_an_export_removes_a_file(scenarios, tmp_path, stage):
    scenario = scenarios["update"]
    at = scenario.point(stage, lambda s: (s.stage, s.action) == (stage, "remove"))
    project = copy_of(scenario.start, tmp_path / "p")
    assert Run(project, None, signal.SIGKILL, at).wait().status == -signal.SIGKILL
    assert_recovers(project, scenario, at)


@pytest.mark.parametrize(
    ("stage", "fault", "status"),
    [
        ("scan", signal.SIGKILL, -9),
        ("image_embeddings/dino", signal.SIGKILL, -9),
        ("repacked", signal.SIGKILL, -9),
        ("text_embeddings/bert", signal.SIGINT, 1),
        ("tars", "full disk", 1),
    ],
)
def test_a_fault_under_dagster(scenarios, tmp_path, stage, fault, status):
    scenario = scenarios["first"]
    at = scenario.point("dagster", lambda s: (s.stage, s.action) == (stage, "write"))
    project = copy_of(scenario.start, tmp_path / "p")
    ending = Run(project, "run", fault, at).wait()
    assert ending.status == status, ending.message
    assert "Traceback" not in ending.message
    assert {"full disk": "disk is full", signal.SIGINT: "interrupted"}.get(
        fault, ""
    ) in ending.message
    assert_recovers(project, scenario, at, through_dagster=True)


@pytest.mark.parametrize("stage", ["scan", "preprocessed_hdf5", "image_embeddings/dino", "one"])
def test_ctrl_c(scenarios, tmp_path, stage):
    scenario = scenarios["update"]
    at = scenario.point("ctrl-c", lambda s: (s.stage, s.action) == (stage, "write"))
    project = copy_of(scenario.start, tmp_path / "p")
    assert Run(project, None, signal.SIGINT, at).wait().status == 130
    assert_recovers(project, scenario, at)


WRITES = {
    "marker": r"store/embedding-assets\.json",
    "listing": r"store/scan/\d+\.parquet",
    "order": r"store/scan/order\.parquet",
    "page of keys": r"store/scan/keys/.*",
    "census": r"store/census/.*",
    "scan note": r"store/scan/last\.json",
    "model note": r"store/models/.*",
    "manifest": r"store/manifest/.*",
    "text segment": r"store/preprocessed/texts/.*\.h5",
    "pixel segment": r"store/preprocessed/(pixels|headers)/.*\.h5",
    "array segment": r"store/embeddings/.*\.h5",
    "receipt": r"store/(embeddings|preprocessed)/.*\.parquet",
    "current fingerprint": r".*/current\.json",
    "selection": r"store/selection/.*",
    "ledger": r"store/ledgers/.*",
    "version page": r"store/versions/pages/.*",
    "version": r"store/versions/\d+\.json",
    "tar": r"out/tars/.*\.tar",
    "repacked tar": r"out/repacked/.*\.tar",
    "shuffled tar": r"out/shuffled/.*\.tar",
    "huggingface": r"out/hub/.*",
    "sizes": r".*/sizes\.json",
    "parquet": r"out/vectors/.*",
    "sample_h5": r"out/each/.*",
    "embeddings_h5": r"out/one/.*",
    "kohya_cache": r"img/.*\.npz",
}


def kinds_of_write(steps):
    """Per step that writes, the kind of file that its bytes end up in."""
    kinds, targets = {}, {}
    for step in reversed(steps):
        if step.action == "rename":
            targets[step.path] = step.target
        elif step.action == "write":
            [kinds[step]] = [k for k, p in WRITES.items() if re.fullmatch(p, targets[step.path])]
    return kinds


@pytest.mark.parametrize("kind", WRITES)
def test_a_full_disk_at_each_kind_of_write(scenarios, tmp_path, kind):
    scenario = scenarios["first"]
    kinds = kinds_of_write(scenario.steps)
    at = scenario.point(kind, lambda step: kinds.get(step) == kind)
    project = copy_of(scenario.start, tmp_path / "p")
    ending = Run(project, None, "full disk", at).wait()

    assert ending.status == 1
    assert ending.message.startswith(f"The disk is full at {project.root}/")
    assert not list(project.root.rglob("*.tmp"))
    assert_recovers(project, scenario, at)


def test_a_full_disk_while_the_scan_spools(scenarios, tmp_path, monkeypatch):
    scenario = scenarios["update"]
    project = copy_of(scenario.start, tmp_path / "p")
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
        call = project.cli("plan", "pipeline.yaml")
        with pytest.raises(OSError, match="No space left"):
            project.run()
    assert (call.status, "The disk is full" in call.err) == (1, True)
    assert_recovers(project, scenario, scenario.steps[0])


@pytest.mark.parametrize("action", ["write", "rename", "renamed", "remove"])
def test_a_kill_in_gc_loses_nothing(scenarios, tmp_path, action):
    fragmented = copy_of(scenarios["update"].start, tmp_path / "fragmented")
    fragmented.run()
    project = copy_of(fragmented, tmp_path / "p")
    steps = Run(fragmented, "gc").wait().steps
    at = random.Random(action).choice([step for step in steps if step.action == action])
    assert Run(project, "gc", signal.SIGKILL, at).wait().status == -signal.SIGKILL

    assert results(project) == scenarios["update"].expected
    assert set(computed(project.run()).values()) == {0}
    assert project.cli("gc", "pipeline.yaml").status == 0
    assert len(project.graph().store.own_files()) == len(fragmented.graph().store.own_files())
    assert strays(project) == []


@pytest.mark.parametrize(("name", "command"), [("first", "run"), ("first", None), ("update", None)])
def test_two_runs_at_once_both_end_well(scenarios, tmp_path, name, command):
    project = copy_of(scenarios[name].start, tmp_path / "p")
    runs = [Run(project, command) for _ in range(2)]
    endings = [run.wait() for run in runs]
    assert [ending.status for ending in endings] == [0, 0], [ending.message for ending in endings]
    assert results(project) == scenarios[name].expected
    assert strays(project) == []
