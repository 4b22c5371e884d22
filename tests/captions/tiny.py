"""Tiny seeded image-text-to-text models, and the plain loop that they are compared with."""

from functools import cache

from PIL import Image, ImageOps

from tests.kit.models import letter_tokenizer

_CHAT = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}<end_of_utterance>"
    "{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
)
_SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SHAPE |= {"num_attention_heads": 2, "initializer_range": 0.5}
_VISION = _SHAPE | {"image_size": 16, "patch_size": 4}


def _tokenizer():
    from tokenizers import decoders

    tokenizer = letter_tokenizer(1024)
    special = ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _save(model, processor, folder):
    """Rows end at different steps, and sampling is what the checkpoint asks for."""
    tokenizer, settings = processor.tokenizer, model.generation_config
    settings.eos_token_id = tokenizer.convert_tokens_to_ids(["</s>", *"QWE"])
    settings.begin_suppress_tokens = [
        *settings.eos_token_id,
        *tokenizer.all_special_ids,
        tokenizer.convert_tokens_to_ids(" "),
    ]
    tokenizer.add_special_tokens({"additional_special_tokens": list("QWE")}, False)
    settings.pad_token_id, settings.do_sample = 0, True
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def llava(folder):
    import transformers as t

    tokenizer = _tokenizer()
    config = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(**_VISION),
        text_config=t.LlamaConfig(vocab_size=len(tokenizer), **_SHAPE),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    images = t.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = t.LlavaProcessor(images, tokenizer, 4, chat_template=_CHAT, **options)
    _save(t.LlavaForConditionalGeneration(config), processor, folder)


def idefics(folder):
    """SmolVLM's architecture, which cuts an image into tiles by its shape."""
    import transformers as t

    tokenizer = _tokenizer()
    config = t.Idefics3Config(
        vision_config=_VISION,
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **_SHAPE},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=0,
        initializer_range=0.5,
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor = t.Idefics3Processor(t.Idefics3ImageProcessorPil(**sizes), tokenizer, 4, _CHAT)
    _save(t.Idefics3ForConditionalGeneration(config), processor, folder)


def blip(folder):
    """It has no chat template, and its `generate` chooses the end and pad tokens itself."""
    import transformers as t

    tokenizer = _tokenizer()
    ids = {"bos_token_id": 2, "sep_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    text = {"vocab_size": len(tokenizer), "encoder_hidden_size": 32, **ids, **_SHAPE}
    config = t.BlipConfig(vision_config=_VISION, text_config=text, initializer_range=0.5)
    t.BlipForConditionalGeneration(config).save_pretrained(folder)
    images = t.BlipImageProcessorPil(size={"height": 16, "width": 16})
    t.BlipProcessor(images, tokenizer).save_pretrained(folder)


@cache
def _loaded(name):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(name)


def plain_caption(name, path, prompt, max_new_tokens, **image_settings):
    """One image through `generate`, as a model card shows it."""
    model, processor = _loaded(name)
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    with Image.open(path) as image:
        images = [ImageOps.exif_transpose(image).convert("RGB")]
    inputs = processor(text=text, images=images, return_tensors="pt", **image_settings)
    ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    new = ids[0, inputs["input_ids"].shape[1] :]
    return processor.decode(new, skip_special_tokens=True).strip()
