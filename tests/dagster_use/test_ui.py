"""The Dagster UI, in a browser."""

import os
import re
import shutil
import sys
import urllib.request

import pytest

from tests.kit.browser import browser_page, screenshot
from tests.kit.dagster import CHECKOUT, PROGRAMS, History, free_port, started, wait_for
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


def test_our_ui_command_serves_the_pipeline_from_the_home_beside_it(photos, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "embedding_assets", "ui", "pipeline.yaml", "--port", port]
    with started(command, tmp_path / "ui.log", cwd=photos.root):
        assets = wait_for(lambda: assets_at(f"http://127.0.0.1:{port}"), "the UI")
    assert '["photos","image_embeddings","dino"]' in assets
    assert (photos / "dagster_home/history").is_dir()
