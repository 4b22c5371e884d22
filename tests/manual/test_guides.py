"""Each guide, followed from top to bottom on the demo's photos.

Every file is written, and every command and Python block is run. Each line that a guide shows must
be among those that its command prints, though with any numbers. The models are the real ones,
except that a tiny one stands in for Wan.
"""

import contextlib
import re
import shlex
import subprocess

import numpy as np
import pytest
import yaml
from PIL import Image

from embedding_assets.cli.demo import PHOTOS, write_demo
from tests.kit.data import tar_bytes
from tests.retrieval.kit import pdf
from tools.reference import ROOT

pytestmark = pytest.mark.slow
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


def film(demo, *keys, step=2):
    """Two seconds of a pan across each photo."""
    from tests.video.kit import written

    photos = [Image.open(next(demo.glob(f"{key}.*"))).convert("RGB") for key in keys]
    wide = [np.asarray(photo.resize((300, 192))) for photo in photos]
    return written([one[:, step * n : step * n + 256].copy() for one in wide for n in range(20)])


def data_for(guide, demo):
    """The files that a guide starts from."""
    photos = {p: next(demo.glob(f"{p.key}.*")) for p in PHOTOS}
    if guide == "photos":
        yield from ((f"photos/{file.name}", file.read_bytes()) for file in demo.iterdir())
        yield from ((f"photos/{photo.key}.txt", photo.caption) for photo in photos)
    if guide == "subset":
        for photo, file in photos.items():
            label = "animals" if photo.key in ("cat", "horse", "astronaut") else "things"
            yield f"photos/{label}/{file.name}", file.read_bytes()
    if guide == "large-job":
        for number in range(3):
            own = list(photos.values())[number::3]
            yield f"raw/{number:05d}.tar", tar_bytes({file.name: file.read_bytes() for file in own})
    if guide == "videos":
        yield "videos/tour.mp4", film(demo, "cat", "rocket", "coffee")
        yield "videos/still.mp4", film(demo, "astronaut", step=0)
    if guide == "fine-tune":
        yield from {"data/walk.mp4": film(demo, "astronaut"), "data/walk.txt": "a person"}.items()
        yield from {
            "data/cat.png": (demo / "cat.png").read_bytes(),
            "data/cat.txt": "a cat",
        }.items()
    if guide == "search-index":
        yield "docs/account.html", "<h1>Passwords</h1><p>Choose Forgot password to get a link.</p>"
        yield "docs/billing.md", "# Billing\n\nInvoices go out on the first of each month.\n"
        yield "docs/terms.pdf", pdf("You may cancel at any time.")


def run(project, command):
    program, *arguments = shlex.split(command)
    if program != "embedding-assets":
        return subprocess.check_output(["bash", "-c", command], cwd=project.root, text=True)
    call = project.cli(*arguments)
    assert call.status == 0, call.err
    return call.out


def shape(line):
    return re.sub(r"\d[\d.,]*", "0", " ".join(line.split()))


def follow(guide, project, models, demo):
    """Yield each command of a guide, the lines that the guide shows, and what was printed."""
    for name, content in data_for(guide.stem, demo):
        project.write(name, content)
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", guide.read_text()):
        if text.startswith("# pipeline.yaml, as init writes it"):
            assert yaml.safe_load(project.file.read_text()) == yaml.safe_load(text)
        if WAN in text:
            from tests.recipes.musubi import wan

            text = text.replace(WAN, models.made_by(wan)).replace("[960, 544]", "[96, 64]")
        if text.startswith("# pipeline.yaml"):
            project.write("pipeline.yaml", text)
        elif language == "yaml":
            project.write("pipeline.yaml", project.file.read_text() + text)
            run(project, "embedding-assets run")
        elif language == "python":
            with contextlib.chdir(project.root):
                exec(text, {})
        elif language == "console":
            for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", text)[1:]):
                yield command, shown, run(project, command)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_works_as_written(guide, project, models, tmp_path):
    demo = write_demo(tmp_path / "demo").with_name("photos")
    for command, shown, printed in follow(guide, project, models, demo):
        lines = [shape(line) for line in printed.splitlines()]
        for line in shown:
            start, is_cut, _ = shape(line).partition("...")
            assert any(own.startswith(start) if is_cut else own == start for own in lines), printed
        assert shown or not printed, command
