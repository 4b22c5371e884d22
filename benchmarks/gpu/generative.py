"""A VAE and a captioner on a GPU, against the usual loops."""

import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import architectures, baselines, data
from benchmarks.gpu import DEVICE, HALF, TOLERANCE
from benchmarks.harness import Ours, Row, alternate, faster, require_close, timed
from embedding_assets import open_dataset


def latents(folder: Path, tiny: bool, batch: int = 4) -> Iterator[Row]:
    """The images have their bucket's size already, so both sides encode the same pixels."""
    if not all(map(find_spec, ("diffusers", "cv2"))):
        print("The VAE is left out: it needs diffusers and OpenCV.", file=sys.stderr)
        return
    from diffusers import AutoencoderKL

    name, side = architectures.vae(folder / "vae", tiny=tiny), 256 if tiny else 1024
    paths, means = data.photos(folder / "images", 2 if tiny else 256, side), []
    for path in paths:
        Image.open(path).resize((side, side)).save(path, quality=88)
    vae = {"kind": "vae", "model": name, "buckets": {"resolution": side}}
    ours = Ours(
        folder / "ours",
        source={"kind": "folder", "path": str(folder / "images")},
        image_embeddings={"vae": vae},
        compute={"device": DEVICE},
    )
    model = AutoencoderKL.from_pretrained(name, torch_dtype=HALF).to(DEVICE)

    @torch.inference_mode()
    def loop() -> None:
        means.clear()
        for start in range(0, len(paths), batch):
            pixels = np.stack([Image.open(path) for path in paths[start : start + batch]])
            scaled = torch.from_numpy(pixels).to(DEVICE).permute(0, 3, 1, 2) / 127.5 - 1
            means.extend(model.encode(scaled.to(HALF)).latent_dist.mean.float().cpu().numpy())

    seconds = alternate(
        {"ours": ours.first_run, "loop": partial(timed, loop)},
        lambda: require_close(ours.arrays("vae/image"), means, TOLERANCE),
    )
    work = f"SDXL's VAE at {side} px"
    yield faster(work, f"a loop with batch {batch}", len(paths), *seconds.values(), 1)


def captions(folder: Path, tiny: bool, prompt: str = "a photo of") -> Iterator[Row]:
    """Both sides use float32. In half precision, random weights leave words tied too often."""
    name, tokens = architectures.llava(folder / "llava", tiny=tiny), 4 if tiny else 64
    paths, written = data.photos(folder / "images", 2 if tiny else 64, 500), {}
    auto = {"model": name, "prompt": prompt, "max_new_tokens": tokens, "precision": "float32"}
    ours = Ours(
        folder / "ours",
        source={"kind": "folder", "path": str(folder / "images")},
        generated_texts={"auto": auto},
        compute={"device": DEVICE},
    )
    model = baselines.load(name, torch.float32, DEVICE, "AutoModelForImageTextToText")
    processor = transformers.AutoProcessor.from_pretrained(name)

    def loop() -> None:
        for path in paths:
            inputs = processor(Image.open(path), f"<image> {prompt}", return_tensors="pt")
            ids = model.generate(**inputs.to(DEVICE), max_new_tokens=tokens, do_sample=False)
            new = ids[0, inputs["input_ids"].shape[1] :]
            written[path.name] = processor.decode(new, skip_special_tokens=True).strip()

    def check() -> None:
        stored = open_dataset(ours.file).table().set_index("key")["auto"]
        if np.mean([stored[key] == caption for key, caption in written.items()]) < 0.9:
            raise SystemExit("Over a tenth of the captions differ, which rounding cannot explain.")

    seconds = alternate({"ours": ours.first_run, "loop": partial(timed, loop)}, check)
    work = f"LLaVA captions of {tokens} tokens"
    yield faster(work, "`generate`, one image at a time", len(paths), *seconds.values(), 5)
