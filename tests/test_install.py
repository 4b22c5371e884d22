"""The package as users get it: installed outside the checkout, from a wheel and from git."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from embedding_assets.cli.demo import write_demo
from tests.kit.data import read_tars

CHECKOUT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_checkout(folder):
    shutil.copytree(CHECKOUT / "embedding_assets", folder / "embedding_assets")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def wheel(folder):
    call(sys.executable, "-m", "build", "--wheel", "--outdir", folder / "dist", folder)
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C", folder]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        call(*git, *step)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_init_and_run_work_on_a_folder_of_captioned_images(tmp_path, package):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    own = Path(
        call(programs / "python", "-c", "import site; print(site.getsitepackages()[0])").strip()
    )
    # The dependencies are borrowed, not downloaded again. A borrowed folder's .pth files are not
    # read, so the checkout stays out of sight.
    (own / "borrowed.pth").write_text(site.getsitepackages()[0])
    requirement = package(copy_of_the_checkout(tmp_path / "source"))
    call(programs / "pip", "install", "--no-deps", "--ignore-installed", requirement)
    shutil.rmtree(tmp_path / "source")

    work, originals = tmp_path / "work", write_demo(tmp_path / "demo").parent / "photos"
    (work / "photos").mkdir(parents=True)
    for name in ("cat.png", "rocket.jpg"):
        shutil.copy(originals / name, work / "photos")
        (work / "photos" / name).with_suffix(".txt").write_text(f"a {name[:-4]}\n")
    options = {"cwd": work, "env": {n: v for n, v in os.environ.items() if n != "PYTHONPATH"}}
    where = call(
        programs / "python", "-c", "import embedding_assets as e; print(e.__file__)", **options
    )
    assert Path(where.strip()).is_relative_to(own)

    call(programs / "embedding-assets", "init", "photos/", **options)
    assert "2 kept" in call(programs / "embedding-assets", "run", "pipeline.yaml", **options)
    samples = read_tars(work / "shards")
    assert {key: s["txt"] for key, s in samples.items()} == {
        "cat.png": b"a cat",
        "rocket.jpg": b"a rocket",
    }
    assert samples["cat.png"]["siglip.npy"].shape == (768,)
    call(
        programs / "embedding-assets",
        "init",
        "photos/",
        "--recipe",
        "lumina",
        "-o",
        "l.yaml",
        **options,
    )
