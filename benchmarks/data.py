"""Seeded inputs, all distinct: photo-sized JPEGs, and texts of varied length."""

import csv
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from embedding_assets.exports.tar import write_tar

WORDS = """a the of in on with and at near under two three old new small large young red green blue
white black golden dark bright quiet busy wooden stone glass empty famous local northern early dog
cat horse bird woman man child people player train boat car bicycle bridge church house street
market garden river lake mountain forest beach field city village station museum castle tower window
table flower tree snow rain sunset morning evening summer winter photo view portrait map detail
standing walking sitting running playing looking holding crossing built taken seen during behind
beside across from over history century festival harbour university valley island""".split()  # noqa: SIM905


def sentence(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words))


def texts(count: int, mean_words: int) -> list[str]:
    """Lengths are log-normal, as those of captions are. A word is about one token."""
    chance, found = random.Random(0), {}
    while len(found) < count:
        found[sentence(chance, max(3, round(mean_words * chance.lognormvariate(-0.125, 0.5))))] = (
            None
        )
    return list(found)


def photo(seed: int, long_side: int | None = None) -> Image.Image:
    """Noise at several scales, which takes about as many JPEG bits as a photograph does."""
    chance = np.random.default_rng(seed)
    long = long_side or int(chance.choice([800, 1024, 1280, 1600, 2048]))
    size = long, int(long * chance.choice([9 / 16, 2 / 3, 3 / 4]))
    size = size[::-1] if chance.random() < 0.3 else size

    def layer(step: int) -> Image.Image:
        shape = size[1] // step + 2, size[0] // step + 2, 3
        return Image.fromarray(chance.integers(0, 256, shape, np.uint8)).resize(
            size, Image.Resampling.BILINEAR
        )

    return Image.blend(Image.blend(layer(200), layer(24), 0.3), layer(3), 0.15)


def photos(folder: Path, count: int, long_side: int | None = None) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:07d}.jpg" for number in range(count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: photo(n, long_side).save(paths[n], quality=88), range(count)))
    return paths


def table(path: Path, header: list[str], rows) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)
    return path


def captioned_photos(
    folder: Path, count: int, long_side: int | None = None
) -> tuple[list[Path], dict]:
    """The photos, and the `source:` of a table that lists them."""
    paths = photos(folder / "images", count, long_side)
    rows = zip((path.stem for path in paths), texts(count, 12), strict=True)
    return paths, {
        "kind": "table",
        "path": str(table(folder / "photos.csv", ["id", "caption"], rows)),
        "key": "id",
        "images": {"image": "images/{id}.jpg"},
        "texts": {"caption": "caption"},
    }


def text_source(folder: Path, captions: list[str]) -> dict:
    path = table(folder / "texts.csv", ["id", "caption"], enumerate(captions))
    return {"kind": "table", "path": str(path), "key": "id", "texts": {"caption": "caption"}}


@cache
def _picture(seed: int, long_side: int) -> bytes:
    photo(seed, long_side).save(file := io.BytesIO(), "JPEG", quality=93)
    return file.getvalue()


def web_jpeg(number: int, long_side: int = 500) -> bytes:
    """About 50 kB. There are 251 pictures, and a comment makes every file distinct."""
    return b"\xff\xd8\xff\xfe\x00\x0b%09d" % number + _picture(number % 251, long_side)[2:]


def tars(folder: Path, count: int, each: int = 1000, long_side: int = 500) -> Path:
    """As img2dataset writes them."""
    folder.mkdir(parents=True, exist_ok=True)
    captions = texts(count, 12)

    def members(numbers: range):
        for n in numbers:
            yield f"{n:09d}.jpg", web_jpeg(n, long_side)
            yield f"{n:09d}.json", json.dumps({"key": f"{n:09d}", "caption": captions[n]}).encode()
            yield f"{n:09d}.txt", captions[n].encode()

    for start in range(0, count, each):
        with (folder / f"{start // each:05d}.tar").open("wb") as file:
            write_tar(file, members(range(start, min(start + each, count))))
    return folder
