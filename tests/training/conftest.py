import pytest

from tests.kit.data import csv_text, jpeg
from tests.kit.project import Project

CLASSES = "cat", "dog", "fox"


class Labelled(Project):
    """Photos sorted by class. Every third has a second caption, and 0004 is not an image."""

    def __init__(self, root, count=30, **sections):
        super().__init__(root)
        self.rows = []
        self.add(count)
        self.write("img/0004.jpg", "not an image")
        fields = {"images": {"image": "img/{id}.jpg"}, "texts": {"caption": ["text", "other"]}}
        source = {"kind": "table", "path": "photos.csv", "key": "id", **fields}
        splits = {"train": 0.7, "val": 0.3}
        self.configure(**{"source": source, "shard_size": 5, "splits": splits, **sections})

    def add(self, count):
        for number in range(len(self.rows), len(self.rows) + count):
            self.write(f"img/{number:04d}.jpg", jpeg(number, (48, 40) if number % 4 else (40, 56)))
            label = min(number // 10, 2)
            self.rows.append(
                {
                    "id": f"{number:04d}",
                    "text": f"a {CLASSES[label]}{'!' * (number % 5)} {number}",
                    "other": "" if number % 3 else f"also {number}{'.' * (number > 9)}",
                    "label": label,
                    "weight": "" if number < 5 else number if number < 20 else number + 0.5,
                    "owner": f"owner {number // 3}",
                    "split": "test" if number >= 25 else "train",
                }
            )
        self.save()

    def save(self):
        self.write("photos.csv", csv_text(self.rows))

    @property
    def kept(self):
        return {row["id"]: row for row in self.rows if row["id"] != "0004"}

    def captions(self, key):
        return [text for text in (self.kept[key]["text"], self.kept[key]["other"]) if text]

    def splits(self):
        table = self.data().table()
        return dict(zip(table["key"], table["split"], strict=True))

    def keys_in(self, split):
        return [key for key, name in self.splits().items() if name == split and key in self.kept]


@pytest.fixture
def labelled(tmp_path):
    """With no model."""
    return Labelled(tmp_path / "labelled")


def with_models(root, models, **sections):
    encoders = {
        "text_embeddings": {"text": {"model": models.clip}},
        "image_embeddings": {"dino": {"model": models.dino}},
    }
    return Labelled(root, **encoders | sections)
