"""A small real dataset: photos from scikit-image, with some wrong captions."""

import csv
import importlib.util
import io
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from embedding_assets.core.errors import PipelineError, install_hint


class Photo(NamedTuple):
    key: str
    file: str
    """In scikit-image's data folder."""
    credit: str
    caption: str
    second_caption: str = ""


PHOTOS = (
    Photo(
        "cat",
        "chelsea.png",
        "Stefan van der Walt, CC0",
        "a close-up of a tabby cat's face",
        "a red sports car",
    ),
    Photo(
        "astronaut",
        "astronaut.png",
        "NASA, public domain",
        "a smiling astronaut in an orange space suit beside a flag",
    ),
    Photo(
        "coffee",
        "coffee.png",
        "Rachel Michetti, CC0",
        "a cup of espresso on a red saucer with a spoon",
        "coffee on a wooden table",
    ),
    Photo("rocket", "rocket.jpg", "SpaceX, public domain", "a rocket on its launch pad at dusk"),
    Photo(
        "photographer",
        "camera.png",
        "Lav Varshney, CC0",
        "a black and white photo of a man with a camera on a tripod",
    ),
    Photo(
        "coins",
        "coins.png",
        "Brooklyn Museum, no known copyright restrictions",
        "rows of ancient coins on a dark background",
    ),
    Photo(
        "galaxies",
        "hubble_deep_field.jpg",
        "NASA, public domain",
        "distant galaxies seen through a space telescope",
    ),
    Photo("horse", "horse.png", "Andreas Preuss, CC0", "a black silhouette of a horse"),
    Photo(
        "retina",
        "retina.jpg",
        "Mikael Häggström, CC0",
        "a medical photograph of the retina of a human eye",
    ),
    Photo("bricks", "brick.png", "CC0Textures, CC0", "a grey brick pavement texture"),
    Photo("gravel", "gravel.png", "CC0Textures, CC0", "a golden retriever catching a frisbee"),
    Photo("grass", "grass.png", "linolafett, CC0", "a slice of pepperoni pizza on a plate"),
    Photo(
        "clock",
        "clock_motion.png",
        "Stefan van der Walt, public domain",
        "a yellow school bus in the snow",
    ),
)
WRONG = ("gravel", "grass", "clock")
"""The photos whose only caption is deliberately wrong. So is the cat's second."""

_PIPELINE = """\
# The demo: keep the captions that match their photo, and pack the result for training.
# Edit a caption in captions.csv and run again: only that row is computed.
name: demo
source:
  kind: table
  path: captions.csv
  key: id
  images: {image: "photos/{file}"}
  texts: {caption: [caption, second_caption]}
store: store
shard_size: 5
text_embeddings:
  siglip_text: {model: google/siglip-base-patch16-224, fields: [caption]}
image_embeddings:
  siglip_image: {model: google/siglip-base-patch16-224, fields: [image]}
filters:
  - kind: caption_similarity
    image: siglip_image/image
    text: siglip_text/caption
    threshold: 0.04
exports:
  filtered_shards:
    kind: webdataset
    path: shards
    arrays: {siglip.npy: siglip_image/image}
"""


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
    (folder / "pipeline.yaml").write_text(_PIPELINE, "utf-8")
    (folder / "CREDITS.txt").write_text("\n".join(credits) + "\n", "utf-8")
