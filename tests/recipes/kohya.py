"""Tiny diffusers folders of SDXL, FLUX and SD3, and their caches computed with none of our code."""

import json
import string
from functools import cache

import numpy as np

from tests.encoders.tiny import need_the_latents_extra, write_json

SCALING = {"sdxl": (0.13025, None), "flux": (0.3611, 0.1159), "sd3": (1.5305, 0.0609)}


def _clip(folder, number, name, width, pad):
    import transformers

    letters = string.punctuation + string.ascii_lowercase + string.digits  # `!` is 0, as in CLIP.
    start, end = "<|startoftext|>", "<|endoftext|>"
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "ca", start, end]
    tokenizer = folder / f"tokenizer{number}"
    write_json(tokenizer / "vocab.json", {token: i for i, token in enumerate(tokens)})
    (tokenizer / "merges.txt").write_text("#version: 0.2\nc a\n")
    special = {"bos_token": start, "eos_token": end, "pad_token": pad or end, "unk_token": end}
    write_json(
        tokenizer / "tokenizer_config.json",
        {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, **special},
    )
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=width,
        projection_dim=width,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=3,
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
    )
    getattr(transformers, name)(config).save_pretrained(folder / f"text_encoder{number}")


def _t5(folder, number):
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.printable[:94]]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    tokenizer.save_pretrained(folder / f"tokenizer{number}")
    config = T5Config(
        vocab_size=len(pieces),
        d_model=40,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    T5EncoderModel(config).save_pretrained(folder / f"text_encoder{number}")


def _vae(folder, name):
    need_the_latents_extra()
    from diffusers import AutoencoderKL

    AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32, 32, 64, 64),
        latent_channels=4 if name == "sdxl" else 16,
        scaling_factor=SCALING[name][0],
        shift_factor=SCALING[name][1],
        use_quant_conv=name == "sdxl",
        use_post_quant_conv=name == "sdxl",
    ).save_pretrained(folder / "vae")
    write_json(folder / "model_index.json", {})


def sdxl(folder):
    _vae(folder, "sdxl")
    _clip(folder, "", "CLIPTextModel", 16, None)
    _clip(folder, "_2", "CLIPTextModelWithProjection", 24, "!")


def flux(folder):
    _vae(folder, "flux")
    _clip(folder, "", "CLIPTextModel", 16, None)
    _t5(folder, "_2")


def sd3(folder):
    _vae(folder, "sd3")
    _clip(folder, "", "CLIPTextModelWithProjection", 16, None)
    _clip(folder, "_2", "CLIPTextModelWithProjection", 24, "!")
    _t5(folder, "_3")


@cache
def _loaded(folder):
    import transformers

    with open(f"{folder}/config.json") as file:
        (name,) = json.load(file)["architectures"]
    return getattr(transformers, name).from_pretrained(folder).requires_grad_(False)


def run(model, tokenizer, texts, length, masked=False, pad=None):
    """One fully padded batch: the outputs, and the tokenizer's."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    if pad is not None:
        tokenizer.pad_token_id = pad
    tokens = tokenizer(
        texts, max_length=length, padding="max_length", truncation=True, return_tensors="pt"
    )
    model = _loaded(model) if isinstance(model, str) else model
    mask = tokens.attention_mask if masked else None
    return model(tokens.input_ids, mask, output_hidden_states=True), tokens


def text_caches(name, folder, texts, masked=False, t5_length=None):
    """For each text, the arrays of the trainer's file."""
    import torch

    def encoder(number, *arguments, tokenizer="", **options):
        paths = f"{folder}/text_encoder{number}", f"{folder}/tokenizer{tokenizer}"
        return run(*paths, texts, *arguments, **options)

    flags = []
    if name == "sdxl":
        (small, _), (large, _) = encoder("", 77), encoder("_2", 77, pad=0)
        arrays = {
            "hidden_state1": small.hidden_states[-2],
            "hidden_state2": large.hidden_states[-2],
            "pool2": large.text_embeds,
        }
    elif name == "flux":
        t5, tokens = encoder("_2", t5_length or 512, masked, tokenizer="_2")
        flags = ["apply_t5_attn_mask"]
        arrays = {
            "l_pooled": encoder("", 77)[0].pooler_output,
            "t5_out": t5.last_hidden_state,
            "txt_ids": torch.zeros(len(texts), t5_length or 512, 3),
            "t5_attn_mask": tokens.attention_mask,
        }
    else:
        small, small_tokens = encoder("", 77, masked)
        large, large_tokens = encoder("_2", 77, masked, pad=0)
        t5, tokens = encoder("_3", t5_length or 256, masked, tokenizer="_3")
        flags = ["apply_lg_attn_mask", "apply_t5_attn_mask"]
        arrays = {
            "lg_out": torch.cat([small.hidden_states[-2], large.hidden_states[-2]], -1),
            "lg_pooled": torch.cat([small.text_embeds, large.text_embeds], -1),
            "t5_out": t5.last_hidden_state,
            "clip_l_attn_mask": small_tokens.attention_mask,
            "clip_g_attn_mask": large_tokens.attention_mask,
            "t5_attn_mask": tokens.attention_mask,
        }
    return [
        {n: a[row].numpy() for n, a in arrays.items()} | dict.fromkeys(flags, np.array(masked))
        for row in range(len(texts))
    ]


def in_original_names(folder, prefix=""):
    """The VAE's encoder as ae.safetensors and whole checkpoints name and shape its weights."""
    from safetensors.numpy import load_file

    renamed = [
        ("down_blocks", "down"),
        ("mid_block.resnets.0", "mid.block_1"),
        ("mid_block.resnets.1", "mid.block_2"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("resnets", "block"),
        ("downsamplers.0", "downsample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        (".to_", "."),
    ]
    weights = {}
    for name, weight in load_file(f"{folder}/vae/diffusion_pytorch_model.safetensors").items():
        for old, new in renamed:
            name = name.replace(old, new)
        weights[prefix + name] = weight[..., None, None] if weight.ndim == 2 else weight
    return weights
