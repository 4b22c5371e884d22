"""What is told from a checkpoint's settings files alone: corrections, and a query's prefix."""

import subprocess
import sys

import pytest

from embedding_assets.core.corrections import OldItem
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.encoders.vision import VisionEncoder
from embedding_assets.legacy.encoders import corrections_of
from tests.encoders.tiny import write_json

CPU = {"device": "cpu", "precision": "float32"}
A100 = {"device": "NVIDIA A100-SXM4-80GB", "precision": "float32"}
HALF = A100 | {"precision": "bfloat16"}

SENTENCE = {"modules": [{"path": "", "type": "sentence_transformers.models.Transformer"}]}
GEMMA = {"tokenizer_class": "GemmaTokenizer", "do_lower_case": True}
SIGLIP_2 = {"config": {"model_type": "siglip"}, "tokenizer_config": GEMMA}
ROTARY = {"config": {"model_type": "qwen3", "rope_theta": 1e6}}
LEFT = {"tokenizer_config": {"padding_side": "left"}}
CASED = {"sentence_bert_config": {"do_lower_case": True}}


def prompts(default=None, **named):
    settings = {"prompts": named, "default_prompt_name": default}
    return SENTENCE | {"config_sentence_transformers": settings}


def resolved(folder, files, kind=TextEncoder, **options):
    """BERT's files, but for `files`. There are no weights, so nothing can be loaded."""
    usual = {"config": {"model_type": "bert", "property": 1}, "tokenizer_config": {}}
    for name, content in (usual | files).items():
        write_json(folder / f"model/{name}.json", content)
    encoder = kind(kind="transformers", model="model", **options)
    return encoder, encoder.resolve(folder, None)


def corrections(folder, files, kind=TextEncoder, **options):
    encoder, checkpoint = resolved(folder, files, kind, **options)
    return {correction.name: correction for correction in corrections_of(encoder, checkpoint)}


def item(text="A Cat", info=CPU, failure=""):
    return OldItem(lambda: text, failure, info)


@pytest.mark.parametrize(
    ("files", "options", "names"),
    [
        ({}, {}, []),
        (SENTENCE, {}, []),
        (SIGLIP_2, {}, ["lower_case"]),
        (SIGLIP_2 | {"config": {"model_type": "siglip2"}}, {}, []),
        (SIGLIP_2 | {"tokenizer_config": GEMMA | {"tokenizer_class": "SiglipTokenizer"}}, {}, []),
        ({"config": {"model_type": "gemma"}, "tokenizer_config": GEMMA}, {}, []),
        (SENTENCE | CASED, {"pooling": "mean"}, ["lower_case"]),
        (SENTENCE | CASED | {"tokenizer_config": {"do_lower_case": True}}, {"pooling": "cls"}, []),
        (SENTENCE | CASED, {}, []),
        (prompts("q", q="query: "), {"pooling": "mean"}, ["default_prompt"]),
        (prompts("q", q="query: "), {"output": "tokens"}, ["default_prompt"]),
        (prompts("q", q="query: "), {"pooling": "mean", "prefix": ""}, []),
        (prompts("q", q="query: "), {}, []),
        (prompts(q="query: "), {"pooling": "mean"}, []),
        (SENTENCE | ROTARY, {}, ["rotary_buffers"]),
        (SENTENCE | ROTARY, {"pooling": "last"}, []),
        (SENTENCE | ROTARY | LEFT, {"precision": "float32"}, []),
        (SENTENCE | LEFT, {}, ["batch_padding"]),
        (SENTENCE | {"tokenizer": {"padding": {"direction": "Left"}}}, {}, ["batch_padding"]),
        (SENTENCE | {"config": {"model_type": "fnet"}}, {}, ["batch_padding"]),
        (SENTENCE | LEFT | {"config": {"model_type": "xlm-roberta"}}, {}, []),
        (SENTENCE | LEFT, {"pooling": "mean"}, []),
    ],
)
def test_only_a_text_model_that_was_run_wrongly_has_a_correction(tmp_path, files, options, names):
    found = {n: c for n, c in corrections(tmp_path, files, **options).items() if not c.concerns}
    assert list(found) == names
    for correction in found.values():
        assert correction.affects(item(info=HALF))
        assert not correction.affects(item(info=HALF | {"versions": {"torch": "2.14"}}))
        assert not correction.affects(item(info={}, failure="not_finite: NaN"))


@pytest.mark.parametrize(
    ("text", "prefix", "wrong"),
    [("a cat, 猫", None, False), ("a Cat", None, True), ("Été", "", True), ("a cat", "A: ", True)],
)
def test_only_a_text_that_lower_casing_changes_is_stale(tmp_path, text, prefix, wrong):
    assert corrections(tmp_path, SIGLIP_2, prefix=prefix)["lower_case"].affects(item(text)) == wrong


def test_a_rotary_models_float32_segments_stay(tmp_path):
    assert not corrections(tmp_path, SENTENCE | ROTARY)["rotary_buffers"].affects(item(info=A100))


def test_of_image_models_only_vit_mae_is_stale_on_a_cpu(tmp_path):
    assert corrections(tmp_path, {"config": {"model_type": "vit"}}, VisionEncoder) == {}
    (only,) = corrections(tmp_path, {"config": {"model_type": "vit_mae"}}, VisionEncoder).values()
    assert only.affects(item(b""))


def test_float32_images_are_stale_only_from_a_gpu_that_has_tf32(tmp_path):
    (tf32,) = corrections(tmp_path, {}, VisionEncoder, precision="float32").values()
    newer = [A100["device"], "NVIDIA L4", "NVIDIA GeForce RTX 4090", "NVIDIA RTX 2000 Ada"]
    others = ["cpu", "mps", "Tesla T4", "Tesla V100-SXM2-16GB", "NVIDIA GeForce RTX 2080 Ti"]
    assert [d for d in newer + others if tf32.affects(item(b"", CPU | {"device": d}))] == newer


def test_corrections_import_no_torch(tmp_path):
    resolved(tmp_path, SIGLIP_2)
    script = """
import pathlib, sys
from embedding_assets.encoders.text import TextEncoder
encoder = TextEncoder(kind="transformers", model="model")
checkpoint = encoder.resolve(pathlib.Path(sys.argv[1]), None)
from embedding_assets.legacy.encoders import corrections_of
print(len(corrections_of(encoder, checkpoint)), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"2 False\n"


@pytest.mark.parametrize(
    ("files", "options", "prefix"),
    [
        (SENTENCE, {"prefix": "passage: "}, "query: "),
        (prompts(query="", document=""), {"prefix": "search_document: "}, "search_query: "),
        (prompts("document", query="find: ", document="text: "), {}, "find: "),
        (prompts(query="find: "), {"query_prefix": ""}, ""),
        (SENTENCE, {"prefix": "a photo of "}, None),
        ({}, {}, None),
    ],
)
def test_a_search_query_gets_the_models_query_prompt(tmp_path, files, options, prefix):
    encoder, checkpoint = resolved(tmp_path, files, **options)
    assert encoder.search_prefix(checkpoint) == prefix


def test_a_query_prefix_makes_nothing_stale(tmp_path):
    plain, checkpoint = resolved(tmp_path, {})
    asking, _ = resolved(tmp_path, {}, query_prefix="query: ")
    assert asking.fingerprint(checkpoint) == plain.fingerprint(checkpoint)
