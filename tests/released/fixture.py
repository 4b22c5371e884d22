"""A copy of what the release wrote, ready to run."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.kit.project import Project
from tests.released.weights import add_weights

HERE = Path(__file__).parent
needs_the_extras = pytest.mark.skipif(
    not all(map(find_spec, ("cv2", "diffusers", "pillow_heif"))),
    reason="The fixture was made with the extras `latents` and `heic`.",
)


def copy_of_the_release(tmp_path, monkeypatch):
    shutil.copytree(HERE / "format1", tmp_path / "release")
    shutil.copytree(HERE / "format1_wrong", tmp_path / "release/wrong")
    shutil.copytree(HERE / "format1_tagged", tmp_path / "release/tagged")
    (tmp_path / "release/tagged/models").symlink_to("../models")
    hub = str(add_weights(tmp_path / "release"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", hub)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Project(tmp_path / "release")
