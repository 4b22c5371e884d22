"""The script for a GPU host, at a tiny size. It stops by itself if any outputs differ."""

import os
import subprocess
import sys

import pytest

from tests.kit.dagster import CHECKOUT

WITHOUT_DAGSTER = (
    "import runpy, sys; sys.modules['dagster'] = sys.modules['ray'] = None; "
    "sys.argv[1:] = ['--tiny']; runpy.run_module('benchmarks.gpu', run_name='__main__')"
)


@pytest.mark.slow
def test_it_runs_with_no_dagster_and_no_hub():
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "ROUNDS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_DAGSTER],
        cwd=CHECKOUT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][1:]
    assert [row[0].split()[1] for row in rows] == [
        "DINOv2-large",
        "DINOv2-large",
        "`torch.compile`",
        "ViT-B/32,",
        "Stream",
        "Stream",
        "Every",
        "BERT-base",
        "Gemma-2-2B",
        "SDXL's",
        "LLaVA",
        "Least",
    ]
    assert float(rows[-1][2]) > 0.99
