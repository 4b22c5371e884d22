"""Tiny seeded models in the layouts of Wan, Qwen-Image, Z-Image and FLUX.2 klein, and what
musubi-tuner computes with them, written out plainly."""

import html
import math
import re

import numpy as np
import torch
import yaml
from PIL import Image

from tests.kit.models import WIDTH, letter_tokenizer

CHAT = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
SYSTEM = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
)
SHAPE = {
    "vocab_size": 99,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
VAE_2D = {
    "block_out_channels": [32] * 4,
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 1,
}


def _save(folder, text_encoder, vae):
    text_encoder.save_pretrained(folder / "text_encoder")
    letter_tokenizer(2000, chat_template=CHAT).save_pretrained(folder / "tokenizer")
    vae.save_pretrained(folder / "vae")


def wan(folder):
    from diffusers import AutoencoderKLWan
    from transformers import UMT5Config, UMT5EncoderModel

    config = UMT5Config(vocab_size=99, d_model=WIDTH, d_kv=16, d_ff=48, num_layers=2, num_heads=2)
    _save(folder, UMT5EncoderModel(config), AutoencoderKLWan(base_dim=4))


def qwen_image(folder):
    from diffusers import AutoencoderKLQwenImage
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    text = SHAPE | {
        "num_hidden_layers": 2,
        "rope_parameters": rope,
        "bos_token_id": 2,
        "eos_token_id": 98,
    }
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
    }
    model = Qwen2_5_VLForConditionalGeneration(
        Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )
    _save(folder, model, AutoencoderKLQwenImage(base_dim=4))


def _qwen3(layers):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    return Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=layers, head_dim=16, **SHAPE))


def z_image(folder):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(latent_channels=16, use_quant_conv=False, scaling_factor=0.3611, **VAE_2D)
    _save(folder, _qwen3(3), vae)


def flux2_klein(folder):
    from diffusers import AutoencoderKLFlux2

    vae = AutoencoderKLFlux2(**VAE_2D)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.001, 2)
    _save(folder, _qwen3(28), vae)


def start(project, recipe, folder, *flags, resolution=(96, 64)):
    """Run `init`, and put the tiny models and a small resolution into its file."""
    call = project.cli("init", "data", "--recipe", recipe, *flags)
    assert call.status == 0, call.err
    spec = project.spec = yaml.safe_load(project.file.read_text())
    spec["text_embeddings"]["text"]["model"] = vae_of(project)["model"] = folder
    vae_of(project)["buckets"] = {"resolution": list(resolution)}
    project.configure()
    return call


def vae_of(project):
    return (project.spec.get("video_embeddings") or project.spec["image_embeddings"])["vae"]


def in_bucket(pixels, resolution=(96, 64)):
    import cv2

    area, (height, width) = math.prod(resolution), pixels.shape[:2]
    shorts = range(int(area**0.5) // 2 // 16 * 16, int(area**0.5) + 16, 16)
    sizes = sorted({s for a in shorts for b in [area // a // 16 * 16] for s in ((a, b), (b, a))})
    w, h = sizes[np.abs([a / b - width / height for a, b in sizes]).argmin()]
    scale = max(w / width, h / height)
    size = int(width * scale + 0.5), int(height * scale + 0.5)
    if scale > 1:
        pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))
    else:
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    left, top = (size[0] - w) // 2, (size[1] - h) // 2
    return pixels[top : top + h, left : left + w, :3]


@torch.no_grad()
def latents(recipe, folder, frames):
    import diffusers

    names = {"wan": "Wan", "qwen_image": "QwenImage", "z_image": "", "flux2_klein": "Flux2"}
    vae = getattr(diffusers, f"AutoencoderKL{names[recipe]}").from_pretrained(f"{folder}/vae")
    pixels = (
        torch.from_numpy(np.stack(list(map(in_bucket, frames)))).permute(3, 0, 1, 2) / 127.5 - 1
    )
    if recipe in ("wan", "qwen_image"):
        mean, std = (
            torch.tensor(vae.config[f"latents_{n}"]).view(-1, 1, 1, 1) for n in ("mean", "std")
        )
        return (vae.encode(pixels[None]).latent_dist.mode()[0] - mean) / std
    mode = vae.encode(pixels[None, :, 0]).latent_dist.mode()
    return vae.bn.eval()(torch.pixel_unshuffle(mode, 2))[0] if recipe == "flux2_klein" else mode[0]


@torch.no_grad()
def text_states(recipe, folder, caption):
    import ftfy
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/tokenizer")
    names = {"wan": "UMT5EncoderModel", "qwen_image": "Qwen2_5_VLForConditionalGeneration"}
    model = getattr(transformers, names.get(recipe, "Qwen3ForCausalLM")).from_pretrained(
        f"{folder}/text_encoder"
    )
    asked = f"<|im_start|>user\n{caption}<|im_end|>\n<|im_start|>assistant\n"
    text = {
        "wan": re.sub(r"\s+", " ", html.unescape(html.unescape(ftfy.fix_text(caption)))).strip(),
        "qwen_image": SYSTEM + asked,
        "z_image": asked,
        "flux2_klein": f"{asked}<think>\n\n</think>\n\n",
    }[recipe]
    length = 1058 if recipe == "qwen_image" else 512
    inputs = tokenizer(
        text, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    states, real = (
        model(**inputs, output_hidden_states=True).hidden_states,
        inputs.attention_mask.sum(),
    )
    if recipe == "flux2_klein":
        return torch.cat([states[n][0] for n in (9, 18, 27)], 1)
    return states[-2 if recipe == "z_image" else -1][0, 34 * (recipe == "qwen_image") : real]
