"""Text encoders. The texts differ in length and share a batch; each reference call has one."""

import json
import shutil

import numpy as np
import pytest
import torch

from embedding_assets import load_encoder
from embedding_assets.core.errors import PipelineError
from tests.encoders import tiny
from tests.encoders.plain import assert_close, prompt_states, sentence_vectors
from tests.kit import reference
from tests.kit.models import letter_tokenizer

TEXTS = ["a cat", "two dogs on a long road", "x", "cat.jpg"]
LONG = "far more than any of these models takes. " * 3


def outputs(model, text, **tokenizing):
    inputs = reference.tokenizer(model)(
        text, truncation=True, padding_side="right", return_tensors="pt", **tokenizing
    )
    return reference.model(model)(**inputs, output_hidden_states=True)


def states(model, text, layer=-1, **tokenizing):
    return outputs(model, text, **tokenizing).hidden_states[layer][0].numpy()


def assert_each(stored, expected, texts=TEXTS, error=1e-4):
    for array, text in zip(stored, texts, strict=True):
        assert_close(array, expected(text), error)


@pytest.mark.parametrize("name", ["bert", "clip"])
def test_pooled_is_the_models_own_vector_cut_at_its_own_length(texts, models, name):
    model = getattr(models, name)
    stored = texts([*TEXTS, LONG], model=model)
    assert_each(stored, lambda text: reference.text_vector(model, text), [*TEXTS, LONG])


def test_siglip_is_padded_to_its_full_length(texts, models):
    model = models.made_by(tiny.siglip)
    stored = texts(TEXTS, model=model)
    assert_each(stored, lambda text: reference.text_vector(model, text, padding="max_length"))
    assert not np.allclose(stored[0], reference.text_vector(model, TEXTS[0]), atol=1e-2)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [("cls", lambda s: s[0]), ("mean", lambda s: s.mean(0)), ("last", lambda s: s[-1])],
)
def test_pooling_reads_only_real_tokens(texts, models, pooling, pool):
    stored = texts(TEXTS, model=models.bert, pooling=pooling, layer=-2)
    assert_each(stored, lambda text: pool(states(models.bert, text, -2)))


def test_a_model_with_no_vector_of_its_own_asks_for_pooling(texts, models):
    with pytest.raises(PipelineError, match="Set `pooling:`"):
        texts(TEXTS, model=models.made_by(tiny.gemma))


@pytest.mark.parametrize(("layer", "blocks"), [(-1, 4), (-2, 3), (-4, 1), (0, 0), (2, 2), (4, 4)])
def test_a_layer_is_read_and_no_later_block_runs(texts, project, models, layer, blocks):
    model = models.made_by(tiny.gemma)
    stored = texts(TEXTS, model=model, output="tokens", layer=layer)
    assert_each(stored, lambda text: states(model, text, layer))

    encoder, ran = load_encoder(project.file, "it"), []

    def note(module, *_):
        if type(module).__name__ == "Gemma2Attention":
            ran.append(module.layer_idx)

    with torch.nn.modules.module.register_module_forward_hook(note):
        encoder.encode(TEXTS)
    assert ran == list(range(blocks))


@pytest.mark.parametrize("save", [tiny.deberta, tiny.multilingual])
def test_inner_layers_of_other_architectures(texts, models, save):
    model = models.made_by(save)
    stored = texts(TEXTS, model=model, output="tokens", layer=-2)
    assert_each(stored, lambda text: states(model, text, -2))


def test_a_layer_or_length_that_the_model_lacks_is_refused(texts, models):
    with pytest.raises(PipelineError, match="between -3 and 2"):
        texts(TEXTS, model=models.bert, output="tokens", layer=3)
    with pytest.raises(PipelineError, match="up to 64 tokens"):
        texts(TEXTS, model=models.bert, max_length=65)


def test_max_length_counts_the_prefix_and_keeps_the_end_token(texts, project, models):
    stored = texts(TEXTS, model=models.bert, output="tokens", max_length=12, prefix="q: ")
    assert_each(stored, lambda text: states(models.bert, "q: " + text[:7]))
    ids = project.data().get("1", "it/text", array="input_ids")
    assert ids.tolist() == reference.tokenizer(models.bert)("q: two dog").input_ids


def test_padding_keep_gives_the_rows_of_a_padded_pass(texts, project, models):
    for model in (models.bert, models.made_by(tiny.gemma)):
        stored = texts(TEXTS, model=model, output="tokens", max_length=20, padding="keep")
        for array, text in zip(stored, TEXTS, strict=True):
            assert_close(array, states(model, text, padding="max_length", max_length=20))
        mask = project.data().get("0", "it/text", array="attention_mask")
        assert mask.tolist() == [1] * 7 + [0] * 13


def fnet(folder):
    from transformers import FNetConfig, FNetModel

    config = FNetConfig(vocab_size=99, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    FNetModel(config).save_pretrained(folder)
    letter_tokenizer(64, model_input_names=["input_ids"]).save_pretrained(folder)


def test_a_model_that_padding_would_disturb_is_not_padded(texts, models):
    model = models.made_by(fnet)
    stored = texts(TEXTS, model=model, output="tokens", max_length=10)
    assert_each(stored, lambda text: states(model, text, max_length=10))


def t5(folder):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=99, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    T5ForConditionalGeneration(config).save_pretrained(folder)
    letter_tokenizer(64).save_pretrained(folder)


def test_an_encoder_decoder_gives_its_encoders_states(texts, models):
    model = models.made_by(t5)

    def expected(text):
        inputs = reference.tokenizer(model)(text, return_tensors="pt")
        return reference.model(model).encoder(**inputs).last_hidden_state[0].numpy()

    assert_each(texts(TEXTS, model=model, output="tokens"), expected)


def test_empty_text_is_filtered_or_encoded(texts, project, models):
    assert len(texts(["a", "", "  "], model=models.bert)) == 1
    assert project.outcomes()["1"] == project.outcomes()["2"] == ("filtered", "no_text")
    stored = texts(["a", "", "  "], model=models.bert, empty_text="encode")
    assert_each(stored, lambda text: reference.text_vector(models.bert, text), ["a", "", ""])


def test_normalize_scales_each_row_to_unit_length(texts, models):
    stored = texts(TEXTS, model=models.bert, output="tokens", normalize=True)
    for array, text in zip(stored, TEXTS, strict=True):
        rows = states(models.bert, text)
        assert_close(array, rows / np.linalg.norm(rows, axis=1, keepdims=True))


def test_dtype_is_what_is_stored(texts, models):
    stored = texts(TEXTS, model=models.bert, dtype="float16")
    assert_each(stored, lambda t: reference.text_vector(models.bert, t).astype("f2"), error=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_precision_is_what_the_model_runs_in(texts, models, precision):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(models.bert, dtype=precision).requires_grad_(False)
    (stored,) = texts(["a cat"], model=models.bert, precision=precision)

    vector = model(**reference.tokenizer(models.bert)("a cat", return_tensors="pt")).pooler_output
    assert_close(stored, vector[0].float().numpy(), 1e-2)
    assert torch.from_numpy(stored).to(model.dtype).float().tolist() == stored.tolist()


def test_a_checkpoint_saved_in_bfloat16_runs_in_float32(texts, models):
    model = models.made_by(tiny.gemma)
    with open(f"{model}/config.json") as file:
        assert json.load(file)["dtype"] == "bfloat16"
    stored = texts(TEXTS, model=model, output="tokens")
    assert_each(stored, lambda text: states(model, text), error=1e-5)


@pytest.mark.parametrize(
    ("options", "config", "masked"),
    [
        ({}, {}, False),
        ({}, {"use_attention_mask": True}, True),
        ({"attention_mask": True}, {}, True),
    ],
)
def test_a_diffusion_repositorys_text_encoder_is_masked_only_when_asked(
    texts, project, models, options, config, masked
):
    repository = models.made_by(tiny.stable_diffusion)
    file = shutil.copytree(repository, project / "sd") / "text_encoder/config.json"
    tiny.write_json(file, json.loads(file.read_text()) | config)
    stored = texts(
        TEXTS, model="sd", subfolder="text_encoder", output="tokens", padding="keep", **options
    )
    assert_each(stored, lambda text: prompt_states(repository, [text], masked)[0])


def test_sentence_transformers_modules_run_with_their_own_length(texts, models):
    model = models.made_by(tiny.multilingual)
    stored = texts([*TEXTS, LONG], model=model)
    assert_each(stored, lambda text: sentence_vectors(model, [text])[0], [*TEXTS, LONG])


def test_sentence_transformers_modules_take_the_general_options(texts, models):
    model = models.made_by(tiny.multilingual)
    stored = texts(TEXTS, model=model, prefix="q: ", max_length=12, normalize=True)
    for array, text in zip(stored, TEXTS, strict=True):
        (vector,) = sentence_vectors(model, ["q: " + text], 12)
        assert_close(array, vector / np.linalg.norm(vector))


@pytest.mark.parametrize(("options", "prefix"), [({}, "query: "), ({"prefix": ""}, "")])
def test_a_default_prompt_is_used_unless_a_prefix_is_set(texts, project, models, options, prefix):
    model = models.made_by(tiny.multilingual)
    tiny.write_json(
        shutil.copytree(model, project / "model") / "config_sentence_transformers.json",
        {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
    )
    stored = texts(TEXTS, model="model", **options)
    assert_each(stored, lambda text: sentence_vectors(model, [prefix + text])[0])


@pytest.mark.slow
def test_real_minilm_gives_what_sentence_transformers_does(texts):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    stored = texts([*TEXTS, LONG * 20], model=name)
    assert_each(stored, SentenceTransformer(name, device="cpu").encode, [*TEXTS, LONG * 20])
