"""Small real files: pictures, tables and tars."""

import csv
import io
import tarfile

import numpy as np
from PIL import Image


def picture(seed, size=(48, 40)):
    """Smooth coloured blotches, different for each seed."""
    blotches = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def jpeg(seed, size=(48, 40)):
    return encoded(picture(seed, size))


def csv_text(rows, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def tar_bytes(members, mode="w"):
    """`members` maps names to bytes or text, in the order to write them."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def read_tars(folder):
    """Every exported sample by its source key, read with the webdataset library."""
    import json

    import webdataset

    samples = {}
    for path in sorted(folder.glob("*.tar")):
        with path.open("rb") as stream:
            files = webdataset.tariterators.tar_file_expander(
                [{"url": path.name, "stream": stream}]
            )
            for raw in webdataset.tariterators.group_by_keys(files):
                sample = dict(raw, json=json.loads(raw["json"]))
                sample |= {n: np.load(io.BytesIO(v)) for n, v in raw.items() if n.endswith(".npy")}
                assert sample["json"]["source_key"] not in samples
                samples[sample["json"]["source_key"]] = sample
    return samples
