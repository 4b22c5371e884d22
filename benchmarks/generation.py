"""Generated captions, against the loop of a model card: one image at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks import data
from benchmarks.harness import Ours, Row, alternate, faster, timed
from embedding_assets import open_dataset

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Describe this image in detail."
ONE_TILE = {"do_image_splitting": False}
"""For both. In its 13 or more tiles, an image takes a CPU most of a minute, batched or not."""


def generate(folder: Path, count: int = 8, tokens: int = 64) -> Iterator[Row]:
    paths = data.photos(folder / "images", count, 800)
    auto = {"model": SMOLVLM, "prompt": PROMPT, "max_new_tokens": tokens, "processor": ONE_TILE}
    ours = Ours(
        folder / "ours",
        source={"kind": "folder", "path": str(folder / "images")},
        generated_texts={"auto": auto | {"precision": "float32"}},
        compute={"device": "cpu"},
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor, captions = transformers.AutoProcessor.from_pretrained(SMOLVLM), {}
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(asked, add_generation_prompt=True)

    def loop() -> None:
        for path in paths:
            images = [Image.open(path).convert("RGB")]
            inputs = processor(text=text, images=images, return_tensors="pt", **ONE_TILE)
            ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
            new = ids[0, inputs["input_ids"].shape[1] :]
            captions[path.name] = processor.decode(new, skip_special_tokens=True).strip()

    def check() -> None:
        if open_dataset(ours.file).table().set_index("key")["auto"].to_dict() != captions:
            raise SystemExit("The captions differ.")

    taken = alternate({"ours": ours.first_run, "loop": lambda: timed(loop)}, check)
    work = f"SmolVLM-256M captions of up to {tokens} tokens"
    yield faster(work, "`generate`, one image at a time", count, taken["ours"], taken["loop"], 1.5)
