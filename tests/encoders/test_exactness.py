"""Models that give other values than were meant, unless they are run with care."""

import json
import string

import numpy as np
import pytest
import torch
import transformers

from embedding_assets.core.errors import PipelineError
from tests.encoders import tiny
from tests.encoders.families import add_sentence_modules, save_model, save_tokenizer
from tests.encoders.plain import assert_close, normalised
from tests.encoders.stored import loaded
from tests.kit import reference
from tests.kit.data import encoded, picture

TEXTS = ["a cat", "Two Dogs on a long road", "x", "a dog"]
PICTURES = [picture(0, (61, 40)), picture(1, (33, 70))]


def vectors(project, texts=TEXTS, **options):
    return loaded(project, "text", **{"model": "model", **options}).encode(texts)["embedding"]


def mean_states(model, tokenizer, texts):
    outputs = (model(**tokenizer(text, return_tensors="pt")) for text in texts)
    return np.stack([output.last_hidden_state[0].mean(0) for output in outputs])


def edit_json(file, **changes):
    tiny.write_json(file, json.loads(file.read_text()) | changes)


@pytest.mark.parametrize("size", [32, 48])
def test_vit_mae_gives_every_patch_in_order(project, size):
    model = save_model(project / "model", "vit_mae")
    transform = {"resize": [size, size], "crop": "none", "interpolation": "bicubic"}
    options = {"output": "tokens", "transform": transform | {"mean": 0.5, "std": 0.5}}
    stored = loaded(project, "image", model="model", **options).encode(PICTURES)["hidden_state"]

    model.embeddings.random_masking = lambda patches, noise: (patches, None, None)
    for array, image in zip(stored, PICTURES, strict=True):
        pixels = torch.from_numpy(normalised(image.resize((size, size)), 0.5, 0.5))[None]
        states = model(pixels, interpolate_pos_encoding=size != 32).last_hidden_state[0]
        assert len(array) == 1 + (size // 8) ** 2
        assert_close(array, states.numpy())


def test_a_model_that_hashes_with_no_seed_is_refused(project):
    lsh = {"attn_layers": ["lsh"], "lsh_attn_chunk_length": 8, "num_buckets": 4}
    small = {"axial_pos_embds": False, "feed_forward_size": 16, "attention_head_size": 8}
    save_model(project / "model", "reformer", **lsh, **small)
    save_tokenizer(project / "model")
    with pytest.raises(PipelineError, match="different values each time"):
        vectors(project, pooling="mean")


def change_states(monkeypatch, model_class, change):
    forward = model_class.forward

    def changed(self, *arguments, **named):
        outputs = forward(self, *arguments, **named)
        outputs.last_hidden_state = change(outputs.last_hidden_state)
        return outputs

    monkeypatch.setattr(model_class, "forward", changed)


@pytest.mark.parametrize("kind", ["text", "sentence", "image"])
def test_any_model_whose_two_passes_differ_is_refused(project, models, monkeypatch, kind):
    field, model_class, options = {
        "text": ("text", "BertModel", {"model": models.bert, "output": "tokens"}),
        "sentence": ("text", "DistilBertModel", {"model": models.made_by(tiny.multilingual)}),
        "image": ("image", "Dinov2Model", {"model": models.dino, "pooling": "mean"}),
    }[kind]
    change_states(monkeypatch, getattr(transformers, model_class), torch.nn.Dropout(0.1))
    with pytest.raises(PipelineError, match="different values each time"):
        loaded(project, field, **options)


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("float16", 1e-2)])
@pytest.mark.parametrize("field", ["text", "image"])
def test_a_model_that_mixes_its_rows_gets_one_input_at_a_time(
    project, models, monkeypatch, field, precision, error
):
    name, inputs = (models.bert, TEXTS) if field == "text" else (models.dino, PICTURES)
    model = reference.model(name)
    change_states(monkeypatch, type(model), lambda states: states + states.mean(0))
    encoder = loaded(project, field, model=name, pooling="mean", precision=precision)
    prepare = reference.tokenizer(name) if field == "text" else reference.processor(name)
    assert_close(encoder.encode(inputs)["embedding"], mean_states(model, prepare, inputs), error)


@pytest.mark.parametrize(("family", "sizes"), [("bert", [4]), ("fnet", [1, 2, 1])])
@pytest.mark.parametrize("sentence", [False, True])
def test_batches_are_as_large_as_is_safe(project, family, sizes, sentence):
    save_model(project / "model", family)
    save_tokenizer(project / "model", padding_side="left")
    if sentence:
        add_sentence_modules(project / "model")
    encoder = loaded(project, "text", model="model", pooling="model" if sentence else "mean")
    seen = []

    def count(module, _, output):
        if type(module).__name__ in ("BertEmbeddings", "FNetEmbeddings"):
            seen.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(count):
        encoder.encode(TEXTS)
    assert seen == sizes


@pytest.mark.parametrize("sentence", [False, True])
@pytest.mark.parametrize("strategy", ["BatchLongest", {"Fixed": 40}])
@pytest.mark.parametrize("direction", ["Left", "Right"])
def test_padding_saved_in_tokenizer_json_changes_nothing(project, direction, strategy, sentence):
    model, tokenizer = save_model(project / "model", "bert"), save_tokenizer(project / "model")
    pad = {"pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>", "pad_to_multiple_of": 8}
    padding = {"strategy": strategy, "direction": direction, **pad}
    edit_json(project / "model/tokenizer.json", padding=padding)
    if sentence:
        add_sentence_modules(project / "model")
    stored = vectors(project, pooling="model" if sentence else "mean")
    assert_close(stored, mean_states(model, tokenizer, TEXTS))


@pytest.mark.parametrize("family", ["siglip", "siglip2"])
def test_siglip_2_gets_lower_case_text(project, family):
    model = save_model(project / "model", family)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]
    vocabulary = {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": []}
    names = {"model_input_names": ["input_ids"], "padding_side": "right"}
    transformers.GemmaTokenizer(**vocabulary, **names).save_pretrained(project / "model")
    edit_json(project / "model/tokenizer_config.json", do_lower_case=True)

    tokenizer = transformers.Siglip2Tokenizer(**vocabulary, **names)
    inputs = tokenizer(TEXTS, padding="max_length", max_length=64, return_tensors="pt")
    assert_close(vectors(project), model.get_text_features(**inputs).pooler_output.numpy())


@pytest.mark.slow
def test_real_siglip_2_gives_what_its_own_tokenizer_class_does(project):
    name, texts = "google/siglip2-base-patch16-224", ["A Red Car", "ÉCOLE ΟΔΟΣ", "a red car"]
    stored = vectors(project, texts, model=name)
    tokenizer = transformers.Siglip2Tokenizer.from_pretrained(name)
    ids = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    assert_close(stored, reference.model(name).get_text_features(ids).pooler_output.numpy())
    assert_close(stored[0], stored[2])


@pytest.mark.parametrize(("options", "prefix"), [({}, "query: "), ({"prefix": ""}, "")])
def test_pooling_keeps_a_sentence_models_default_prompt(project, options, prefix):
    model, tokenizer = save_model(project / "model", "bert"), save_tokenizer(project / "model")
    add_sentence_modules(project / "model", prompts={"q": "query: "}, default_prompt_name="q")
    expected = mean_states(model, tokenizer, [prefix + text for text in TEXTS])
    assert_close(vectors(project, pooling="mean", **options), expected)


@pytest.mark.parametrize("pooling", ["model", "mean"])
def test_a_sentence_model_that_asks_for_lower_case_gets_it(project, pooling):
    model, tokenizer = save_model(project / "model", "bert"), save_tokenizer(project / "model")
    add_sentence_modules(project / "model")
    tiny.write_json(project / "model/sentence_bert_config.json", {"do_lower_case": True})
    expected = mean_states(model, tokenizer, map(str.lower, TEXTS))
    assert_close(vectors(project, pooling=pooling), expected)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_rotary_frequencies_stay_float32(project, precision):
    from sentence_transformers import SentenceTransformer

    save_model(project / "model", "qwen3")
    save_tokenizer(project / "model")
    add_sentence_modules(project / "model", "lasttoken")
    theirs = SentenceTransformer(str(project / "model"), model_kwargs={"dtype": precision})
    assert theirs[0].auto_model.rotary_emb.inv_freq.dtype == torch.float32
    text = string.ascii_letters[:46]
    expected = theirs.encode([text]).astype(np.float32)
    assert_close(vectors(project, [text], precision=precision), expected, 1e-6)


def test_a_sentence_models_later_modules_run_in_its_precision(project, models):
    model = models.made_by(tiny.multilingual)
    narrow = vectors(project, model=model, precision="bfloat16")
    assert_close(narrow, vectors(project, model=model), 5e-2)
    assert torch.from_numpy(narrow).bfloat16().float().tolist() == narrow.tolist()


def test_tf32_is_off_while_a_model_runs_and_the_trainer_gets_it_back(project, models, monkeypatch):
    backends, seen = torch.backends, []
    flags = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    encoder = loaded(project, "image", model=models.dino, precision="float32")

    def look(states):
        seen.extend(flag.fp32_precision for flag in flags)
        return states

    change_states(monkeypatch, transformers.Dinov2Model, look)
    torch.set_float32_matmul_precision("medium")
    try:
        encoder.encode(PICTURES)
        assert [flag.fp32_precision for flag in flags] == ["tf32", "tf32", "bf16"]
        assert torch.get_float32_matmul_precision() == "medium"
        assert backends.cudnn.allow_tf32
        assert backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (len(seen), set(seen) - {"ieee", "none"}) == (3, set())


def test_a_trainers_autocast_does_not_reach_the_model(project, models):
    with torch.autocast("cpu", torch.bfloat16):
        (stored,) = vectors(project, ["a cat"], model=models.bert)
        assert torch.is_autocast_enabled("cpu")
    assert_close(stored, reference.text_vector(models.bert, "a cat"))


def test_dinov3_needs_no_torchvision(project):
    """Its processor rescales, then resizes in floating point, then normalises."""
    model = save_model(project / "model", "dinov3_vit")
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    settings = {"size": {"height": 32, "width": 24}, "resample": 2, "do_center_crop": None}
    tiny.write_json(
        project / "model/preprocessor_config.json",
        {"image_processor_type": "DINOv3ViTImageProcessorFast", **settings},
    )
    stored = loaded(project, "image", model="model").encode(PICTURES)["embedding"]
    for array, image in zip(stored, PICTURES, strict=True):
        pixels = torch.from_numpy(normalised(image, mean, std))[None]
        pixels = torch.nn.functional.interpolate(pixels, (32, 24), mode="bilinear", antialias=True)
        assert_close(array, model(pixels).pooler_output[0].numpy())


def test_debertas_ids_are_those_of_its_sentencepiece_file(project, models):
    from sentencepiece import SentencePieceProcessor

    model, text = models.made_by(tiny.deberta), "the ﬁle\xa0of ½ a ｃlaim… café"  # noqa: RUF001
    ids = loaded(project, "text", model=model, output="tokens").encode(text)["input_ids"]
    assert ids[0].tolist() == [1, *SentencePieceProcessor(f"{model}/spm.model").encode(text), 2]


def test_gemma_2_soft_caps_its_attention(project):
    save_model(project / "model", "gemma2", attn_logit_softcapping=0.1)
    model = transformers.AutoModel.from_pretrained(project / "model", attn_implementation="eager")
    expected = mean_states(model.requires_grad_(False), save_tokenizer(project / "model"), TEXTS)
    assert_close(vectors(project, pooling="mean"), expected)


def test_a_segment_records_the_libraries_versions(images, project, models):
    import h5py
    import PIL

    images([encoded(PICTURES[0])], model=models.dino)
    (segment,) = (project / "store/embeddings").rglob("*.h5")
    with h5py.File(segment) as file:
        versions = json.loads(file.attrs["info"])["versions"]
    assert versions == {m.__name__: m.__version__ for m in (torch, transformers, PIL)}
