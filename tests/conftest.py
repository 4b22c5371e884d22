import os

import pytest

from tests.kit.models import Models
from tests.kit.project import Photos, Project
from tests.released.fixture import copy_of_the_release

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}
for _name in ("DAGSTER_HOME", "EMBEDDING_ASSETS_PIPELINES"):
    os.environ.pop(_name, None)
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share the cores already.
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "models"
    root.mkdir(exist_ok=True)
    return Models(root)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def photos(tmp_path, models):
    return Photos(tmp_path / "photos", models)


@pytest.fixture
def release(tmp_path, monkeypatch):
    return copy_of_the_release(tmp_path, monkeypatch)
