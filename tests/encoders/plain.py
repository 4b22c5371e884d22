"""Arithmetic written out plainly, with none of our code, and the comparison with it."""

from functools import cache

import numpy as np
from safetensors.numpy import load_file

from tests.kit import reference


def assert_close(actual, expected, error=1e-4):
    """The same dtype and shape, and each row within `error` of its own length."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    difference = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
    lengths = np.linalg.norm(expected.astype(np.float64), axis=-1)
    worst = np.max(difference / np.maximum(lengths, 1e-30))
    assert worst <= error, f"relative error {worst:.2g}"


def normalised(image, mean, std):
    """A Pillow image as float32 (3, height, width)."""
    values = (np.asarray(image, np.float32) / 255 - np.float32(mean)) / np.float32(std)
    return np.ascontiguousarray(values.transpose(2, 0, 1))


def on_pixels(model, pixels, **options):
    """The model's outputs for a list of normalised images."""
    import torch

    return reference.model(model)(pixel_values=torch.from_numpy(np.stack(pixels)), **options)


def sentence_vectors(model, texts, max_length=48):
    """For `tiny.multilingual`: the mean over real tokens, then the dense layer."""
    inputs = reference.tokenizer(model)(
        texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
    )
    states, mask = reference.model(model)(**inputs).last_hidden_state, inputs.attention_mask
    means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return means.numpy() @ load_file(f"{model}/2_Dense/model.safetensors")["linear.weight"].T


def prompt_states(repository, texts, masked=False):
    """A diffusion pipeline's prompt embeddings: (texts, 77, width)."""
    inputs = reference.tokenizer(f"{repository}/tokenizer")(
        texts, padding="max_length", truncation=True, return_tensors="pt"
    )
    model = reference.model(f"{repository}/text_encoder")
    return model(inputs.input_ids, inputs.attention_mask if masked else None)[0].numpy()


@cache
def _vae(repository):
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(repository, subfolder="vae").requires_grad_(False)


def posterior(repository, pixels):
    """The VAE's mean and deviation for uint8 (height, width, 3)."""
    import torch

    latent = _vae(repository).encode(torch.from_numpy(normalised(pixels, 0.5, 0.5))[None])
    return latent.latent_dist.mean[0].numpy(), latent.latent_dist.std[0].numpy()
