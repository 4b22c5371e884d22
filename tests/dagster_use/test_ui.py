"""The Dagster UI, in a browser."""

import os
import re
import shutil
import sys
import urllib.request

import pytest

from embedding_assets.orchestration import internals
from tests.dagster_use.test_own_project import MONITORED
from tests.kit.browser import browser_page, screenshot
from tests.kit.dagster import CHECKOUT, PROGRAMS, History, free_port, started, wait_for
from tests.kit.hanging import has_ended, hung_process, with_a_hanging_encoder
from tests.kit.project import Project

pytestmark = pytest.mark.slow


def answer(url, data=None):
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read().decode()
    except OSError:
        return ""


def assets_at(url):
    found = answer(f"{url}/graphql", b'{"query": "{assetNodes {assetKey {path}}}"}')
    return found if "path" in found else ""


def test_dagster_dev_in_the_checkout_shows_the_demo_and_a_click_builds_it(tmp_path):
    checkout, port = tmp_path / "checkout", free_port()
    for name in (".env", "workspace.yaml", "pyproject.toml", "dagster_home/dagster.yaml"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, checkout / name)
    environment = os.environ | {"PWD": str(checkout), "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    url, command = f"http://127.0.0.1:{port}", [PROGRAMS / "dagster", "dev", "-p", port]
    with (
        started(command, tmp_path / "dev.log", cwd=checkout, env=environment),
        browser_page(2400, 1000) as page,
    ):
        wait_for(lambda: assets_at(url), "the UI")
        demo = Project(checkout / "demo")
        demo.spec = {"name": "demo"}
        history = History(demo, checkout / "dagster_home")

        page.add_init_script("localStorage.setItem('communityNux', '1')")
        page.goto(f"{url}/asset-groups")
        for name in ("raw_manifest", "siglip_image", "siglip_text", "selection", "filtered_shards"):
            page.locator(".graph-container, #svg-viewport, [data-svg-viewport]").get_by_text(
                name, exact=True
            ).first.wait_for()
        screenshot(page, "before")
        wait_for(lambda: history.instance.get_dynamic_partitions("demo_shards"), "a partition")
        page.reload()
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("dialog").get_by_text("All", exact=True).click()
        launch = page.get_by_role("button", name=re.compile(r"^Launch"))
        launch.wait_for()
        screenshot(page, "dialog")
        launch.click()
        wait_for(history.instance.get_runs, "the launch")
        page.goto("about:blank")  # Drawing the graph takes the cores that the run needs.
        wait_for(lambda: history.records("dataset"), "the run", 420)
        runs = history.instance.get_runs
        wait_for(lambda: all(run.is_finished for run in runs()), "its end")
        assert all(run.is_success for run in runs())
        assert history.shards("filtered_shards") == ["00000", "00001", "00002"]

        page.goto(f"{url}/asset-groups")
        page.get_by_text("refresh", exact=True).first.wait_for()
        page.wait_for_timeout(3000)
        screenshot(page, "lineage")
        page.set_viewport_size({"width": 1440, "height": 1100})
        (failure,) = history.metadata("dataset")["failures"].records
        page.goto(f"{url}/assets/demo/selection")
        page.get_by_text("this shard: kept", exact=True).first.wait_for()
        screenshot(page, "selection_overview")
        page.goto(url + page.get_by_role("link", name="demo/dataset").get_attribute("href"))
        page.get_by_text(failure.data["key"], exact=True).first.wait_for()
        screenshot(page, "dataset")
        page.goto(f"{url}/assets/demo/selection?view=partitions&partition=00002")
        page.get_by_text("this shard: filtered: caption_similarity").wait_for()
        screenshot(page, "selection")
        page.get_by_text("dropped by the threshold").wait_for()


def test_dataset_shows_what_is_stale_and_a_refresh_can_be_cancelled(photos, tmp_path):
    """The launcher reports health, as the one for Kubernetes does."""
    home, port = History(with_a_hanging_encoder(photos), tmp_path / "home", MONITORED), free_port()
    instance, url = home.instance, f"http://127.0.0.1:{port}"
    assets = "raw_manifest", "text_embeddings/hanging", "selection", "filtered_shards"
    command = [PROGRAMS / "dagster", "dev", "-m", "embedding_assets.definitions", "-p", port]
    environment = home.environment | {"PYTHONPATH": str(CHECKOUT)}
    home.refresh()

    def tells_of_dataset(response):
        return "AssetStaleStatusData" in response.url and '"dataset"' in response.request.post_data

    def dataset_is_unsynced():
        with page.expect_response(tells_of_dataset) as answered:
            page.goto(f"{url}/assets/photos/dataset")
        nodes = answered.value.json()["data"]["assetNodes"]
        (node,) = (node for node in nodes if node["assetKey"]["path"][-1] == "dataset")
        if is_unsynced := node["staleStatus"] != "FRESH":
            page.get_by_text("Unsynced").first.wait_for()
        return is_unsynced

    def launch_refresh():
        before = instance.get_runs_count()
        page.goto(f"{url}/assets/photos/refresh")
        page.get_by_role("button", name=re.compile("Materialize$")).click()
        wait_for(lambda: instance.get_runs_count() > before, "the launch")
        return instance.get_runs(limit=1)[0].run_id

    def ending_of(run_id):
        wait_for(lambda: instance.get_run_by_id(run_id).is_finished, "the run's end")
        return instance.get_run_by_id(run_id).status.value

    with (
        instance,
        started(command, tmp_path / "dev.log", cwd=photos.root, env=environment),
        browser_page() as page,
    ):
        wait_for(lambda: assets_at(url), "the UI")
        page.add_init_script("localStorage.setItem('communityNux', '1')")
        assert not dataset_is_unsynced()

        photos.edit_caption("0001", "an edited caption")
        assert home.materialize(["raw_manifest"], ("00000", "00002")).success
        assert dataset_is_unsynced()

        photos.write("hang", "")
        run_id, hung = launch_refresh(), hung_process(photos)
        assert internals.claims(instance, "gpu").holding == [run_id]
        page.goto(f"{url}/runs/{run_id}")
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("button", name="Terminate 1 run").click()
        assert ending_of(run_id) == "CANCELED"
        wait_for(lambda: has_ended(hung), "the model's end")
        assert not internals.claims(instance, "gpu").holding
        assert [home.failed(asset) for asset in assets] == [[]] * 4
        assert dataset_is_unsynced()

        assert ending_of(launch_refresh()) == "SUCCESS"
        assert not dataset_is_unsynced()
        assert home.metadata("text_embeddings/hanging", "00000")["rows computed"] == 1
        page.goto(f"{url}/runs")
        page.get_by_text(run_id[:8]).first.wait_for()
        assert not re.search("process|scanned", page.locator("body").inner_text())

        photos.configure(filters=[{"kind": "text_length", "min": 3}])
        page.goto(f"{url}/asset-groups")
        page.get_by_role("button", name="Reload definitions").click()
        page.get_by_text("Definitions reloaded").wait_for()
        assert dataset_is_unsynced()


def test_our_ui_command_serves_the_pipeline_from_the_home_beside_it(photos, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "embedding_assets", "ui", "pipeline.yaml", "--port", port]
    with started(command, tmp_path / "ui.log", cwd=photos.root):
        assets = wait_for(lambda: assets_at(f"http://127.0.0.1:{port}"), "the UI")
    assert '["photos","image_embeddings","dino"]' in assets
    assert (photos / "dagster_home/history").is_dir()
