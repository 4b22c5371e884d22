"""Plain one-sample transformers calls, with each model's own processor and none of our code."""

from functools import cache

import numpy as np
from PIL import Image


@cache
def model(name):
    import torch
    from transformers import AutoModel

    return AutoModel.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)


@cache
def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@cache
def processor(name):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, backend="pil")


def image_vector(name, image):
    """`image` is a path, or a Pillow image."""
    pixels = (image if isinstance(image, Image.Image) else Image.open(image)).convert("RGB")
    call = getattr(model(name), "get_image_features", model(name))
    return call(**processor(name)(pixels, return_tensors="pt")).pooler_output.flatten().numpy()


def text_vector(name, text, **tokenizing):
    call = getattr(model(name), "get_text_features", model(name))
    inputs = tokenizer(name)(text, truncation=True, return_tensors="pt", **tokenizing)
    return call(**inputs).pooler_output[0].numpy()


def cosine(first, second):
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)
