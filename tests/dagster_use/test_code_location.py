"""Loading `embedding_assets.definitions`."""

import os
import subprocess
import sys

import dagster as dg
import pytest

from embedding_assets.core.errors import PipelineError
from embedding_assets.orchestration.build import code_location
from embedding_assets.orchestration.home import SETTINGS
from embedding_assets.pipeline.loading import pipeline_files
from tests.kit.dagster import CHECKOUT


def test_with_no_set_up_it_holds_the_demo_and_imports_no_torch(tmp_path):
    pytest.importorskip("skimage")
    program = (
        "import sys, dagster\n"
        "from embedding_assets.definitions import defs\n"
        "dagster.Definitions.validate_loadable(defs)\n"
        "print(*sorted(k.to_user_string() for k in defs.resolve_all_asset_keys()), "
        "{'torch', 'transformers'} & set(sys.modules))"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    found = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True, env=environment
    )
    assert found.split() == [
        "demo/dataset",
        "demo/filtered_shards",
        "demo/image_embeddings/siglip_image",
        "demo/preprocessed_hdf5",
        "demo/raw_manifest",
        "demo/refresh",
        "demo/selection",
        "demo/source_scan",
        "demo/text_embeddings/siglip_text",
        "set()",
    ]


def test_several_pipelines_share_a_location_and_a_broken_file_is_named(photos):
    first = photos.configure(schedule={"cron": "0 3 * * *"}, sensor=True).file.read_text()
    photos.write(
        "second.yaml",
        first.replace("name: photos", "name: more-photos").replace("store: store", "store: s2"),
    )
    photos.write("typo.yaml", first.replace("shard_size", "shardsize"))
    photos.write("twin.yml", first)
    definitions = code_location(pipeline_files(str(photos.root)))
    dg.Definitions.validate_loadable(definitions)

    graph = definitions.resolve_asset_graph()
    assert {key.path[0] for key in graph.get_all_asset_keys()} == {
        "photos",
        "more-photos",
        "broken_pipelines",
    }
    typo, twin = (
        graph.get(dg.AssetKey(["broken_pipelines", n])).description
        for n in ("typo_yaml", "twin_yml")
    )
    assert "typo.yaml, line" in typo
    assert "Did you mean 'shard_size'" in typo
    assert "has the same `name` as" in twin


def test_a_location_with_only_a_broken_file_fails_to_load_and_names_it(photos):
    with pytest.raises(PipelineError, match=r"pipeline\.yaml, schedule\.cron: '61 \* \* \* \*'"):
        code_location([photos.configure(schedule={"cron": "61 * * * *"}).file])


def test_the_checkouts_home_has_the_settings_that_the_command_line_writes():
    assert (CHECKOUT / "dagster_home/dagster.yaml").read_text() == SETTINGS
