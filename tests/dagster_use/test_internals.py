"""What `orchestration/internals.py` relies on, with toy assets.

If one of these fails after an upgrade, Dagster has changed: fix that module, or narrow the range of
versions in pyproject.toml.
"""

import re
import time

import dagster as dg
import pytest

from embedding_assets.orchestration import internals, provenance, recovery
from tests.kit.dagster import CHECKOUT, stale_status

LETTERS = dg.StaticPartitionsDefinition(["a", "b"])
RANGE = {internals.RANGE_START: "a", internals.RANGE_END: "b"}


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as found:
        yield found


def test_no_other_module_reaches_into_dagster():
    private = re.compile(r'dagster\._|"dagster/(?!column_|partition_row)|_storage\b|asset_layer')
    modules = (CHECKOUT / "embedding_assets/orchestration").glob("*.py")
    assert [path.name for path in modules if private.search(path.read_text())] == ["internals.py"]


def test_a_step_records_its_own_versions_and_its_children_still_run(instance):
    start, key, ran = dg.AssetKey("start"), dg.AssetKey("letters"), []

    @dg.asset(key=start)
    def starter():
        return dg.MaterializeResult(data_version=dg.DataVersion(internals.CONSTANT_VERSION))

    @dg.multi_asset(
        specs=[dg.AssetSpec(key, deps=[start], code_version="1", partitions_def=LETTERS)],
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def letters(context):
        step = context.op_execution_context
        ran.append((internals.step_key(step), internals.assets_of_the_run(step)))
        assert internals.unfulfilled_run(instance, key).run_id == context.run.run_id
        for letter in context.partition_keys:
            tags = internals.provenance_tags(letter.upper(), "1", {start: None})
            yield dg.AssetMaterialization(key, partition=letter, tags=tags)
        yield internals.unrecorded_result(key)

    @dg.asset(deps=[key])
    def child():
        ran.append("child")
        return dg.MaterializeResult(data_version=dg.DataVersion("given"))

    dg.materialize([letters, child], instance=instance, tags=RANGE)
    assert ran == [("letters", {key: {start}, child.key: {key}}), "child"]
    assert len(instance.fetch_materializations(key, 9).records) == 2
    assert internals.versions_by_partition(instance, key, 0) == {"a": "A", "b": "B"}
    first = provenance.latest(instance, key, "a").number
    assert internals.versions_by_partition(instance, key, first) == {"b": "B"}
    assert internals.unfulfilled_run(instance, key) is None

    graph = dg.Definitions([starter, letters, child]).resolve_asset_graph()
    assert stale_status(instance, graph, key, "a") == "FRESH"
    dg.materialize([starter], instance=instance)
    assert stale_status(instance, graph, key, "a") == "FRESH"
    ours = internals.provenance_tags("", "", {start: provenance.latest(instance, start)})
    theirs = provenance.latest(instance, child.key).tags
    assert {tag.replace("/start", "/letters") for tag in ours} == set(theirs)


def test_a_steps_heartbeat_counts_only_while_that_step_is_under_way(instance):
    def survives(context, step, expiry):
        internals.write_value(instance, recovery._heartbeat_key(context.run_id, step), expiry)
        return not recovery._cause_of_death(instance, instance.get_run_by_id(context.run_id))

    @dg.op
    def first():
        pass

    @dg.op(ins={"after": dg.In(dg.Nothing)})
    def second(context):
        cases = ("first", "1"), ("second", ""), ("second", str(time.time() + 60)), ("second", "1")
        return [survives(context, *case) for case in cases]

    @dg.job
    def both():
        second(first())

    result = both.execute_in_process(instance=instance)
    assert result.output_for_node("second") == [True, True, True, False]


def test_an_event_that_is_reported_now_shows_at_once_and_belongs_to_its_run(instance):
    @dg.asset
    def reporter(context):
        step = context.op_execution_context
        where = step.run_id, step.job_name, internals.step_key(step)
        internals.report_now(instance, dg.AssetMaterialization("other"), *where)
        event = instance.get_latest_materialization_event(dg.AssetKey("other"))
        assert (event.run_id, event.step_key) == (step.run_id, "reporter")

    assert dg.materialize([reporter], instance=instance).success
