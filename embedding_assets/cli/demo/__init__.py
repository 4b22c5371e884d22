"""Writes the demo: a small dataset of photos from scikit-image, with some wrong captions."""

import csv
import importlib.util
import io
import os
import shutil
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from embedding_assets.core.errors import PipelineError, install_hint


class Photo(NamedTuple):
    """One photo of the demo, with its credit and captions."""

    key: str
    file: str
    """The file's name in scikit-image's data folder."""
    credit: str
    caption: str
    second_caption: str


_HERE = files(__name__)
_, *_ROWS = csv.reader((_HERE / "photos.csv").read_text("utf-8").splitlines())
PHOTOS = [Photo(*row) for row in _ROWS]
"""The demo's photos. The captions of `gravel`, `grass` and `clock` are wrong on purpose, as is the
cat's second."""


def write_demo(folder: Path) -> Path:
    """Make the demo in `folder`, unless it is there already. Returns its pipeline file."""
    folder = folder.expanduser().absolute()
    if folder.exists() and not (folder / "CREDITS.txt").exists():
        if not folder.is_dir() or any(folder.iterdir()):
            raise PipelineError(f"{folder} is in use. Give the demo a new or empty folder.")
        _write_files(folder)
    elif not folder.exists():
        # Dagster loads the definitions in several processes at once.
        draft = folder.with_name(f".{folder.name}.{os.getpid()}")
        try:
            _write_files(draft)
            draft.rename(folder)
        except OSError:
            if not (folder / "CREDITS.txt").exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder / "pipeline.yaml"


def _write_files(folder: Path) -> None:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise PipelineError(f"The demo's photos come with scikit-image; {install_hint('demo')}.")
    originals, photos = Path(package.origin).with_name("data"), folder / "photos"
    photos.mkdir(parents=True)
    rows = [("id", "file", "caption", "second_caption")]
    credits = [
        "The photos are those of the scikit-image package. The captions are model-written.\n"
    ]
    for photo in PHOTOS:
        name = photo.key + Path(photo.file).suffix
        shutil.copyfile(originals / photo.file, photos / name)
        rows.append((photo.key, name, photo.caption, photo.second_caption))
        credits.append(f"{name}: {photo.credit}")
    (photos / "broken.jpg").write_bytes((photos / "rocket.jpg").read_bytes()[:4000])
    rows.append(("broken", "broken.jpg", "a download that stopped half-way", ""))
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(rows)
    (folder / "captions.csv").write_text(table.getvalue(), "utf-8")
    (folder / "pipeline.yaml").write_bytes((_HERE / "pipeline.yaml").read_bytes())
    (folder / "CREDITS.txt").write_text("\n".join(credits) + "\n", "utf-8")
