"""sample_arrays: a file for each sample, for a trainer that has no recipe."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from embedding_assets.core.errors import PipelineError
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import jpeg
from tests.recipes.start import changed, stamps

CAPTIONS = {"a": "a cat", "sub/b.v2": "two dogs"}


def export(path, **options):
    return {"kind": "sample_arrays", "path": path, "arrays": {"v": "dino/image"}, **options}


@pytest.fixture
def folder(project, models):
    for number, (stem, caption) in enumerate(CAPTIONS.items()):
        project.write(f"images/{stem}.jpg", jpeg(number))
        project.write(f"images/{stem}.txt", caption)
    return project.configure(
        source={"kind": "folder", "path": "images"},
        text_embeddings={"bert": {"model": models.bert, "output": "tokens", "pooled": True}},
        image_embeddings={"dino": {"model": models.dino}},
    )


def test_two_exports_lie_beside_the_images_with_the_users_own_names(folder, models):
    texts = {"a.b": "bert/caption", "ids": "bert/caption:input_ids", "p": "bert/caption:pooled"}
    exports = {
        "texts": export("images/{stem}_te.safetensors", arrays=texts),
        "vectors": export("images/{stem}.npz", dtype="float16"),
    }
    folder.configure(exports=exports).run()
    before = stamps(folder / "images")
    folder.write("images/a.txt", "edited")
    assert folder.run()["kept"] == 2
    assert changed(before, stamps(folder / "images")) == {"a.txt", "a_te.safetensors"}

    for stem, caption in (CAPTIONS | {"a": "edited"}).items():
        arrays = load_file(folder / f"images/{stem}_te.safetensors")
        inputs = reference.tokenizer(models.bert)(caption, return_tensors="pt")
        outputs = reference.model(models.bert)(**inputs)
        assert set(arrays) == set(texts)
        assert_close(arrays["a.b"], outputs.last_hidden_state[0].numpy())
        assert_close(arrays["p"], outputs.pooler_output[0].numpy())
        np.testing.assert_array_equal(arrays["ids"], inputs.input_ids[0].numpy(), strict=True)
        vector = reference.image_vector(models.dino, folder / f"images/{stem}.jpg")
        assert_close(np.load(folder / f"images/{stem}.npz")["v"], vector.astype(np.float16), 1e-3)


def test_a_vector_stored_beside_token_states_is_not_taken_for_tokens(folder):
    folder.run()
    dataset = folder.data().torch(["bert/caption:pooled", "bert/caption"])
    batch = dataset.collate([dataset[0], dataset[1]])
    lengths = [len(caption) + 2 for caption in CAPTIONS.values()]
    assert batch["bert/caption:attention_mask"].sum(1).tolist() == lengths


def test_a_new_format_or_kind_at_the_same_path_replaces_the_old_files(folder):
    for extension, kind in [("npz", {}), ("safetensors", {}), ("h5", {"kind": "sample_h5"})]:
        folder.configure(exports={"e": export(f"out/{{key}}.{extension}", **kind)}).run()
        assert set(stamps(folder / "out")) == {f"{stem}.jpg.{extension}" for stem in CAPTIONS}


def test_split_keeps_it_to_one_split(photos):
    exports = {name: export(f"{name}/{{id}}.npz", split=name) for name in ("train", "val")}
    photos.configure(splits={"train": 0.5, "val": 0.5}, exports=exports).run()
    table = photos.data().table()
    assert set(table["split"]) == set(exports)
    for name, rows in table.groupby("split"):
        assert set(stamps(photos / name)) == {f"{key}.npz" for key in rows["key"]}


def test_two_samples_with_one_stem_are_named(folder):
    folder.write("images/a.jpeg", jpeg(5))
    with pytest.raises(PipelineError, match=r"a\.jpeg.*a\.jpg"):
        folder.configure(exports={"e": export("out/{stem}.npz")}).run()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "out/{key}.pt"}, "must end in .npz or .safetensors"),
        ({"arrays": {}}, "name at least one"),
        ({"arrays": {"__metadata__": "dino/image"}}, "cannot name an array"),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(PipelineError, match=message):
        folder.configure(exports={"e": export("out/{key}.npz") | options}).run()
