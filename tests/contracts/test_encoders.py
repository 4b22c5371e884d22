"""Every kind of encoder. A new kind fails here until `VARIANTS` gives options for it."""

import numpy as np
import pytest

from embedding_assets import load_encoder
from embedding_assets.encoders import IMAGE_KINDS, TEXT_KINDS
from embedding_assets.encoders.base import Encoder
from tests.encoders import tiny
from tests.encoders.plain import assert_close
from tests.encoders.stored import store_images, store_texts
from tests.kit import models as kit
from tests.kit.data import jpeg
from tests.kit.project import computed

BUCKETS = {"resolution": 32, "min": 16, "max": 64, "step": 16}
VARIANTS = {
    ("text", "transformers"): [
        (kit.clip, {}),
        (tiny.multilingual, {}),
        (tiny.gemma, {"output": "tokens", "layer": -2}),
        (tiny.stable_diffusion, {"subfolder": "text_encoder", "output": "tokens", "pooled": True}),
        (tiny.open_clip, {}),
    ],
    ("image", "transformers"): [
        (kit.clip, {}),
        (kit.dino, {"output": "tokens"}),
        (tiny.timm_vit, {}),
        (tiny.open_clip, {}),
    ],
    ("image", "vae"): [
        (tiny.lumina, {"subfolder": "vae", "buckets": BUCKETS, "flip": True, "alpha_mask": True})
    ],
}
INPUTS = {
    "text": ["a cat", "two dogs on a long road", "x"],
    "image": [jpeg(0), jpeg(1, (20, 70)), jpeg(2)],
}
CASES = [
    pytest.param((field, save, {"kind": kind, **options}), id=f"{field}-{kind}-{save.__name__}")
    for field, kinds in (("text", TEXT_KINDS), ("image", IMAGE_KINDS))
    for kind in kinds
    if kind != "precomputed"  # It runs no model, and has a suite of its own.
    for save, options in VARIANTS[field, kind]
]


class Case:
    def __init__(self, project, field, options):
        self.project, self.field, self.options = project, field, options
        self.inputs = INPUTS[field]

    def store(self, inputs, **options):
        store = store_texts if self.field == "text" else store_images
        return store(self.project, inputs, **self.options, **options)


@pytest.fixture(params=CASES)
def case(request, project, models):
    field, save, options = request.param
    return Case(project, field, options | {"model": models.made_by(save)})


def test_an_item_has_the_declared_arrays_and_is_the_same_alone_as_in_a_batch(case):
    main = case.store(case.inputs)
    data, encoder = case.project.data(), load_encoder(case.project.file, "it")
    kinds = TEXT_KINDS if case.field == "text" else IMAGE_KINDS
    declared = kinds[case.options["kind"]](**case.options).array_names

    for number, one in enumerate(case.inputs):
        alone = encoder.encode(one)
        assert tuple(alone) == declared
        assert_close(main[number], alone[declared[0]][0], 1e-5)
        for name, array in alone.items():
            assert_close(data.get(str(number), f"it/{case.field}", array=name), array[0], 1e-5)
    assert len({array.tobytes() for array in main}) == len(main)


def test_arrays_follow_their_input_to_a_new_key_with_no_model_loaded(case, monkeypatch):
    first = case.store(case.inputs[:2])
    case.project.write("rows.csv", (case.project / "rows.csv").read_text().replace("\n1", "\n2"))
    if case.field == "image":
        (case.project / "1.img").rename(case.project / "2.img")
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "load")
        assert computed(case.project.run()) == {f"it/{case.field}": 0}

    second = case.store(case.inputs[::-1])
    for before, after in zip(first, second[::-1], strict=False):
        np.testing.assert_array_equal(after, before)


def test_float16_is_the_float32_result_rounded(case):
    wide = case.store(case.inputs)
    for narrow, expected in zip(case.store(case.inputs, dtype="float16"), wide, strict=True):
        np.testing.assert_array_equal(narrow, expected.astype(np.float16), strict=True)
