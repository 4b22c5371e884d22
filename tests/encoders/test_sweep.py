"""Many families, through one batch of mixed inputs, against the library's one-sample calls."""

import numpy as np
import pytest
import transformers

from embedding_assets.core.errors import PipelineError
from tests.encoders.families import add_sentence_modules, save_model, save_tokenizer
from tests.encoders.plain import assert_close
from tests.encoders.stored import loaded
from tests.kit.data import picture

TEXTS = ["a cat", "Two dogs on a long road, far from home", "ox", "a dog", "a small red car"]
PICTURES = [picture(0, (61, 40)), picture(1, (33, 70)), picture(2, (20, 20))]

TEXT_FAMILIES = {
    "albert": {},
    "bart": {},
    "bert": {},
    "bloom": {},
    "canine": {"num_hash_buckets": 64},
    "clip": {},
    "convbert": {},
    "deberta-v2": {},
    "distilbert": {},
    "electra": {},
    "fnet": {},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "gemma2": {},
    "gemma3_text": {"sliding_window": 8},
    "gpt2": {},
    "llama": {},
    "longformer": {"attention_window": 4},
    "mamba": {},
    "mobilebert": {"intra_bottleneck_size": 16},
    "modernbert": {"local_attention": 8},
    "mpnet": {"pad_token_id": 1},
    "nystromformer": {},
    "qwen3": {},
    "siglip": {},
    "t5": {},
    "xlm-roberta": {},
    "xlnet": {},
}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2, "patch_size": 4}
WINDOWS = {"depths": [1, 1], "num_heads": [1, 2], "embed_dim": 8, "window_size": 2}
IMAGE_FAMILIES = {
    "beit": {},
    "blip": {},
    "clip": {},
    "convnext": STAGES,
    "deit": {},
    "dinov2": {},
    "dinov3_vit": {},
    "ijepa": {},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "resnet": STAGES,
    "siglip": {},
    "swin": WINDOWS,
    "swinv2": WINDOWS,
    "vit": {},
    "vit_msn": {},
}


def assert_matches(project, field, inputs, expected, **options):
    arrays = loaded(project, field, model="model", **options).encode(inputs)
    rows = next(iter(arrays.values()))
    if "attention_mask" in arrays:
        rows = [row[mask == 1] for row, mask in zip(rows, arrays["attention_mask"], strict=True)]
    for row, tensor in zip(rows, expected, strict=True):
        assert_close(row.flatten(), np.asarray(tensor).flatten())


def assert_every_output_matches(project, field, inputs, model, calls):
    """`calls` has the library's own arguments for each input."""
    tower = getattr(model, "text_model" if field == "text" else "vision_model", model)
    if model.config.is_encoder_decoder:
        tower = model.get_encoder()
    states = [tower(**call).last_hidden_state[0] for call in calls]
    if field == "text":
        states = [rows[: len(text) + 2] for rows, text in zip(states, inputs, strict=True)]
        assert_matches(project, field, inputs, [rows.mean(0) for rows in states], pooling="mean")
    assert_matches(project, field, inputs, states, output="tokens")

    own = getattr(model, f"get_{field}_features", tower)
    vectors = [own(**call).get("pooler_output") for call in calls]
    if vectors[0] is None:
        with pytest.raises(PipelineError, match="no trained pooled output"):
            loaded(project, field, model="model")
    else:
        assert_matches(project, field, inputs, vectors)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_text_family(project, family):
    model = save_model(project / "model", family, **TEXT_FAMILIES[family])
    tokenizer = save_tokenizer(project / "model", padding_side="left")
    full = {"padding": "max_length", "max_length": 64, "padding_side": "right"}
    calls = [tokenizer(t, return_tensors="pt", **full if family == "siglip" else {}) for t in TEXTS]
    assert_every_output_matches(project, "text", TEXTS, model, calls)


@pytest.mark.parametrize("family", [f for f in TEXT_FAMILIES if f not in ("clip", "siglip")])
def test_a_sentence_family_whose_tokenizer_pads_on_the_left(project, family):
    from sentence_transformers import SentenceTransformer

    save_model(project / "model", family, **TEXT_FAMILIES[family])
    save_tokenizer(project / "model", padding_side="left")
    add_sentence_modules(project / "model")
    theirs = SentenceTransformer(str(project / "model"), device="cpu")
    assert_matches(project, "text", TEXTS, map(theirs.encode, TEXTS))


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_an_image_family(project, family):
    model = save_model(project / "model", family, **IMAGE_FAMILIES[family])
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    processor.save_pretrained(project / "model")
    calls = [processor(image, return_tensors="pt") for image in PICTURES]
    assert_every_output_matches(project, "image", PICTURES, model, calls)


def test_siglip_2_at_each_images_own_aspect_ratio(project):
    model = save_model(project / "model", "siglip2")
    processor = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    processor.save_pretrained(project / "model")
    calls = [processor(image, return_tensors="pt") for image in PICTURES]
    vectors = [model.get_image_features(**call).pooler_output for call in calls]
    assert_matches(project, "image", PICTURES, vectors)
