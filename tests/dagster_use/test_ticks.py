"""What the schedule and the sensor ask for."""

import threading

import dagster as dg
import pytest

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.execution import scheduler
from tests.dagster_use.conftest import SHARDS, STAGES, without_models
from tests.dagster_use.test_assets import fail_on


class Ticks:
    def __init__(self, history, kind, **options):
        self.history, self.kind = history, kind
        entry = {"cron": "0 3 * * *", "timezone": "Europe/Paris"} if kind == "schedule" else {}
        history.project.configure(**{kind: entry | options})

    def tick(self, loaded=None):
        definitions, instance = loaded or self.history.definitions(), self.history.instance
        repository = definitions.get_repository_def()
        if self.kind == "schedule":
            build, ticking = dg.build_schedule_context, repository.get_schedule_def
        else:
            build, ticking = dg.build_sensor_context, repository.get_sensor_def
        # Left to the garbage collector, the context would put this instance back in a later test.
        with build(instance, repository_def=repository) as context:
            answer = ticking(f"photos_{self.kind}").evaluate_tick(context)
        self.requests = answer.run_requests
        return answer.skip_message or [span(request) for request in answer.run_requests]

    def launch(self):
        return [
            self.history.materialize(r.asset_selection, tags=r.tags).success for r in self.requests
        ]


def span(request):
    ends = [request.tags.get(f"dagster/asset_partition_range_{end}") for end in ("start", "end")]
    return tuple(map(int, ends)) if all(ends) else request.asset_selection[0].path[-1]


@pytest.mark.parametrize("kind", ["schedule", "sensor"])
def test_a_tick_requests_capped_stale_ranges_and_then_skips(home, photos, kind):
    without_models(photos, compute={"shards_per_run": 2})
    ticks = Ticks(home, kind)
    assert ticks.tick() == [(0, 1), (2, 2)]
    assert all(ticks.launch())
    assert home.shards("filtered_shards") == SHARDS
    assert ticks.tick() == "All 3 shards are up to date."

    photos.add(2)
    photos.edit_caption("0000", "changed")
    assert ticks.tick() == [(0, 0), (2, 3)]


def test_a_tick_says_to_reload_definitions_that_are_older_than_the_file(home, photos):
    without_models(photos)
    ticks = Ticks(home, "schedule")
    loaded, notice = home.definitions(), "Reload the definitions: filtered_shards changed since"
    photos.spec["exports"]["filtered_shards"]["path"] = "elsewhere"
    photos.configure()
    assert (ticks.tick(loaded), ticks.launch()) == ([(0, 2)], [True])
    assert home.metadata("filtered_shards", "00001")["note"].startswith(notice)
    assert ticks.tick(loaded).startswith(notice)
    assert ticks.tick() == "All 3 shards are up to date."


def test_a_tick_leaves_out_shards_that_are_queued_or_running(home):
    ticks = Ticks(home, "schedule")

    def queue(first, last):
        tags = {
            "dagster/asset_partition_range_start": first,
            "dagster/asset_partition_range_end": last,
        }
        run = dg.DagsterRun("by_hand", tags=tags, asset_selection={home.key(STAGES[0])})
        home.instance.add_run(run)

    queue("00001", "00001")
    assert ticks.tick() == [(0, 0), (2, 2)]
    queue("00000", "00002")
    assert ticks.tick() == "3 stale shard(s) are already queued or running."


def test_a_failing_shard_is_tried_a_bounded_number_of_times(home, photos, monkeypatch):
    tried = fail_on(monkeypatch, "00001", [EmbeddingAssetsError("It broke.")] * 9)
    ticks = Ticks(home, "schedule", attempts=2)
    assert (ticks.tick(), ticks.launch()) == ([(0, 2)], [False])
    assert (ticks.tick(), ticks.launch()) == ([(1, 1)], [False])
    assert ticks.tick().startswith("1 shard(s), from 00001, failed 2 times.")
    assert tried.count("00001") == 2
    photos.edit_caption("0004", "fixed")
    assert ticks.tick() == [(1, 1)]


def test_a_scan_that_outlasts_the_tick_is_handed_to_a_run(home, monkeypatch):
    release = threading.Event()
    without_models(home.project)
    ticks = Ticks(home, "schedule", scan_seconds=1)
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "scan_source", lambda *_, **__: release.wait())
        assert ticks.tick() == ["refresh"]
    assert ticks.launch() == [True]
    assert home.shards("filtered_shards") == SHARDS
    release.set()


def test_a_tick_hands_work_that_spans_shards_to_refresh(home, photos):
    without_models(photos).spec["exports"]["filtered_shards"]["repack"] = 5
    ticks = Ticks(home, "sensor", every_seconds=60)
    assert (ticks.tick(), ticks.launch()) == (["refresh"], [True])
    assert ticks.tick() == "All 3 shards are up to date."


def test_a_tick_hands_more_than_one_runs_work_to_refresh_which_keeps_one_stream(home, photos):
    photos.add(93)
    photos.configure(shard_size=1)
    assert Ticks(home, "sensor").tick() == ["refresh"]
    assert Ticks(home, "sensor", max_runs=2).tick() == [(0, 99), (100, 100)]
