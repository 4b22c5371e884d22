"""Photos with exact and near copies in other shards, under an `exclude` filter."""

import json
import re

from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture, read_tars
from tests.kit.project import Photos

THRESHOLD = 0.995


def near_copy(seed, quality=92):
    return encoded(picture(seed), quality=quality)


def report_data(photos):
    photos.do("report", "-o", "report.html")
    page = (photos / "report.html").read_text()
    return json.loads(re.search(r'id="data">(.*?)</script>', page, re.DOTALL)[1])


class Takedowns(Photos):
    """`copy` has the bytes of 0001, and `near` is that picture saved again."""

    def __init__(self, root, models):
        super().__init__(root, models, count=6)
        self.model = models.dino
        self.add_image("copy", jpeg(1))
        self.add_image("near", near_copy(1))
        self.write("takedowns.txt", "")
        self.configure(image_embeddings={"dino": {"model": models.dino}}, filters=[])

    def add_image(self, key, data):
        self.write(f"img/{key}.jpg", data)
        self.rows.append({"id": key, "file": f"{key}.jpg", "caption": f"the picture {key}"})
        self.save()

    def remove(self, key):
        self.rows = [row for row in self.rows if row["id"] != key]
        (self / f"img/{key}.jpg").unlink()
        self.save()

    def exclude(self, *, near=False, before=(), **options):
        entry = {"kind": "exclude", **(options or {"keys": "takedowns.txt"})}
        vectors = {"column": "dino/image", "threshold": THRESHOLD} if near else {}
        return self.configure(filters=[*before, vectors | entry])

    def list_keys(self, *keys):
        self.write("takedowns.txt", "".join(f"{key}\n" for key in keys))
        return self

    def cosine(self, one, other):
        vectors = (reference.image_vector(self.model, self / path) for path in (one, other))
        return reference.cosine(*vectors)

    def dropped(self):
        """Each key that is not kept, with its reason. The tars must hold just the others."""
        outcomes = self.outcomes()
        dropped = {key: reason for key, (status, reason) in outcomes.items() if status != "kept"}
        assert set(read_tars(self / "shards")) == outcomes.keys() - dropped.keys()
        return dropped

    def do(self, command, *arguments):
        call = self.cli(command, "pipeline.yaml", *arguments)
        assert call.status == 0, call.out + call.err
        return call
