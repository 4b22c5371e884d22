"""A plugin of each kind. Its code is part of the fixture's fingerprints, so it cannot change."""

import json
from pathlib import Path

import numpy as np

from embedding_assets import plugins


class Album(plugins.Source):
    def rows(self, path):
        for key, title in json.loads(path.read_text()).items():
            images = {"image": f"img/{key}.png"}
            yield plugins.Row(key=key, texts={"caption": title}, images=images, metadata={"n": 1})


class Letters(plugins.TextEncoder):
    alphabet: Path

    def load(self, device):
        return self.alphabet.read_text().split()

    def encode(self, model, texts):
        return np.array([[text.count(letter) for letter in model] for text in texts])


class Colours(plugins.ImageEncoder):
    side: int = 1

    def encode(self, model, images):
        return np.stack([np.asarray(image)[: self.side, 0].ravel() for image in images]) / 255


class Brightness(plugins.Filter):
    def score(self, sample):
        return sample.arrays["colours"].mean()


class Lines(plugins.Export):
    suffix = ".jsonl"

    def write(self, samples, file):
        for sample in samples:
            size, letters = len(sample.read_image("image")), sample.arrays["letters"].tolist()
            line = [sample.key, sample.texts, sample.metadata, sample.scores, size, letters]
            file.write(json.dumps(line).encode() + b"\n")
