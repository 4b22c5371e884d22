"""An encoder that raises: on one input, on many, on all, or for want of memory."""

import numpy as np
import pytest
import torch
import transformers

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, SampleError
from tests.encoders.families import add_sentence_modules, save_model, save_tokenizer
from tests.encoders.plain import assert_close
from tests.encoders.stored import loaded
from tests.encoders.test_exactness import edit_json
from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture

PLUGIN = """
from pathlib import Path
from embedding_assets.core.errors import PipelineError
from embedding_assets.plugins import TextEncoder

HERE = Path(__file__).parent

class Lengths(TextEncoder):
    def load(self, device):
        return []

    def encode(self, calls, texts):
        calls.append(texts)
        if {when}:
            raise {error}
        return [[len(text)] for text in texts]
"""
KIND = "fragile:Lengths"
HAS_BAD = "any('bad' in text for text in texts)"
CUDA_FULL = torch.AcceleratorError("CUDA error: out of memory\nSearch for `cudaErrorMemory")
OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory."),
    CUDA_FULL,
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("MPS backend out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
    MemoryError(),
]


def fragile(project, when, error="ValueError('no such\\n word')"):
    project.write("fragile.py", PLUGIN.format(when=when, error=error))


def lengths(stored):
    return [int(array[0]) for array in stored]


def test_an_image_on_which_the_model_raises_fails_alone(images, project, models, monkeypatch):
    forward = transformers.Dinov2Model.forward

    def choking(self, pixel_values, **options):
        if (pixel_values.flatten(2).std(2) < 1e-6).all(1).any():
            raise RuntimeError("a flat image")
        return forward(self, pixel_values, **options)

    monkeypatch.setattr(transformers.Dinov2Model, "forward", choking)
    files = [jpeg(n) for n in range(7)]
    files[3] = encoded(picture(0).point(lambda _: 0), "PNG")
    stored = images(files, model=models.dino)

    assert project.outcomes()["3"] == ("failed", "encoder_error: RuntimeError: a flat image")
    for array, number in zip(stored, (0, 1, 2, 4, 5, 6), strict=True):
        assert_close(array, reference.image_vector(models.dino, project / f"{number}.img"))


@pytest.mark.parametrize("sentence", [False, True])
def test_a_text_on_which_the_tokenizer_raises_fails_alone(texts, project, sentence):
    model, tokenizer = save_model(project / "model", "bert"), save_tokenizer(project / "model")
    words = {"type": "WordLevel", "vocab": tokenizer.get_vocab(), "unk_token": "absent"}
    edit_json(project / "model/tokenizer.json", model=words)
    if sentence:
        add_sentence_modules(project / "model")
    stored = texts(["a cat", "café", "x"], model="model", pooling="model" if sentence else "mean")

    assert project.outcomes()["1"][1].startswith("encoder_error: Exception: WordLevel error")
    for array, text in zip(stored, ["a cat", "x"], strict=True):
        states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state
        assert_close(array, states[0].mean(0).numpy())


def test_the_only_new_input_may_be_the_bad_one(texts, project):
    fragile(project, HAS_BAD)
    texts(["a", "bb"], kind=KIND)
    assert lengths(texts(["a", "bb", "bad"], kind=KIND)) == [1, 2]
    assert project.outcomes()["2"] == ("failed", "encoder_error: ValueError: no such word")
    with pytest.raises(SampleError, match="encoder_error: ValueError"):
        loaded(project, "text", kind=KIND).encode(["a", "bad"])


def test_twenty_bad_inputs_fail_and_more_stop_the_run(texts, project):
    fragile(project, HAS_BAD)
    good, bad = ["a" * n for n in range(1, 30)], [f"bad {n}" for n in range(21)]
    with pytest.raises(EmbeddingAssetsError, match=r"over 20 inputs.*no such word.*fragile\.py"):
        texts(good + bad, kind=KIND)
    assert lengths(texts(good + bad[:20], kind=KIND)) == list(range(1, 30))
    with pytest.raises(EmbeddingAssetsError, match="such as input 1, input 2, input 3"):
        loaded(project, "text", kind=KIND).encode(["a", *["bad"] * 21])


@pytest.mark.parametrize("after", [0, 1], ids=["from the start", "in mid-run"])
def test_an_error_that_hits_every_input_is_not_stored(project, after):
    fragile(project, f"(HERE / 'down').exists() and len(calls) > {after}")
    project.write("down", "")
    project.write("rows.csv", "id,text\n0,a\n1,bb\n2,ccc\n")
    project.configure(
        source={"kind": "table", "path": "rows.csv", "key": "id", "texts": {"text": "text"}},
        text_embeddings={"it": {"kind": KIND}},
        compute={"batch_size": 1},
    )
    with pytest.raises(EmbeddingAssetsError, match="raises on every input"):
        project.run()
    (project / "down").unlink()
    project.run()
    assert lengths(project.data().get(key, "it/text") for key in "012") == [1, 2, 3]


def test_an_error_that_does_not_come_again_fails_nothing(texts, project):
    fragile(project, "2 < len(calls) < 5")
    assert lengths(texts(["a", "bb"], kind=KIND)) == [1, 2]


@pytest.mark.parametrize("error", [PipelineError, ConnectionError, ImportError])
def test_an_error_that_is_not_about_an_input_stops_at_once(project, error):
    fragile(project, HAS_BAD, f"{error.__name__}(f'at call {{len(calls)}}')")
    with pytest.raises(error, match=r"^at call 3$"):  # The first two are the probe.
        loaded(project, "text", kind=KIND).encode(["a", "bad", "c"])


def cramped(monkeypatch, error, room):
    """Returns the sizes of the batches that DINOv2 is given."""
    sizes, forward = [], transformers.Dinov2Model.forward

    def within_room(self, pixel_values, **options):
        sizes.append(len(pixel_values))
        if len(pixel_values) > room:
            raise error
        return forward(self, pixel_values, **options)

    monkeypatch.setattr(transformers.Dinov2Model, "forward", within_room)
    return sizes


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=lambda error: type(error).__name__)
def test_each_way_to_run_out_of_memory_halves_the_batch(project, models, monkeypatch, error):
    encoder = loaded(project, "image", model=models.dino)
    pictures, sizes = [picture(n) for n in range(8)], cramped(monkeypatch, error, 2)
    stored = encoder.encode(pictures)["embedding"]
    assert sizes == [8, 4, 2, 2, 2, 2]
    assert_close(stored, np.stack([reference.image_vector(models.dino, p) for p in pictures]))


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=lambda error: type(error).__name__)
def test_running_out_of_memory_while_loading_names_memory(project, models, monkeypatch, error):
    cramped(monkeypatch, error, 0)
    with pytest.raises(EmbeddingAssetsError, match="not enough memory to load") as raised:
        loaded(project, "image", model=models.dino)
    assert not isinstance(raised.value, PipelineError)


def test_a_device_with_room_for_one_input_only_is_enough(project, models, monkeypatch):
    cramped(monkeypatch, CUDA_FULL, 1)
    pictures = [picture(0), picture(1)]
    stored = loaded(project, "image", model=models.dino).encode(pictures)["embedding"]
    assert_close(stored, np.stack([reference.image_vector(models.dino, p) for p in pictures]))


def test_a_device_that_fails_is_not_blamed_on_an_input(project, models, monkeypatch):
    encoder = loaded(project, "image", model=models.dino)
    sizes = cramped(monkeypatch, torch.AcceleratorError("CUDA error: device-side assert"), 0)
    with pytest.raises(EmbeddingAssetsError, match=r"device failed.*device-side assert.*cpu"):
        encoder.encode([picture(0), picture(1)])
    assert sizes == [2]
