"""What a competent person writes: a DataLoader with workers, batch 32, the model's processor."""

import io
import os
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

BATCH = 32
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def load(name, dtype=torch.float32, device="cpu", kind="AutoModel"):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype).eval().to(device)


def image_processor(name):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, backend="pil")


class Photos(Dataset):
    def __init__(self, paths: list[Path], processor) -> None:
        self.paths, self.processor = paths, processor

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.paths[index]).convert("RGB")
        return self.processor(image, return_tensors="pt").pixel_values[0]


@torch.inference_mode()
def image_vectors(
    paths: list[Path], processor, forward: Callable, device="cpu"
) -> Iterable[np.ndarray]:
    loader = DataLoader(
        Photos(paths, processor), BATCH, num_workers=CORES, pin_memory=device != "cpu"
    )
    for batch in loader:
        yield from forward(batch.to(device, non_blocking=True)).float().cpu().numpy()


def write_tar(path: Path, samples: Iterable[tuple[Path, np.ndarray]]) -> list[np.ndarray]:
    vectors = []
    with tarfile.open(path, "w") as tar:
        for photo, vector in samples:
            buffer = io.BytesIO()
            np.save(buffer, vector)
            for extension, data in (("jpg", photo.read_bytes()), ("npy", buffer.getvalue())):
                member = tarfile.TarInfo(f"{photo.stem}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
            vectors.append(vector)
    return vectors


@torch.inference_mode()
def bare_forward(forward: Callable, pixels: torch.Tensor, batch: int) -> None:
    for part in pixels.split(batch):
        forward(part)
    if pixels.is_cuda:
        torch.cuda.synchronize()


@torch.inference_mode()
def padded_states(
    path: Path, texts: list[str], tokenizer, model, length: int, layer: int
) -> list[int]:
    """Hidden states padded to `length`, into one HDF5 dataset. Returns each text's tokens."""
    counts = []
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("states", (len(texts), length, model.config.hidden_size), "f4")
        for start in range(0, len(texts), BATCH):
            batch = texts[start : start + BATCH]
            inputs = tokenizer(
                batch, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
            )
            outputs = model(**inputs.to(model.device), output_hidden_states=layer != -1)
            states = outputs.last_hidden_state if layer == -1 else outputs.hidden_states[layer]
            stored[start : start + BATCH] = states.float().cpu().numpy()
            counts += inputs.attention_mask.sum(1).tolist()
    return counts


def real_rows(path: Path, counts: list[int]) -> list[np.ndarray]:
    with h5py.File(path) as file:
        return [file["states"][row, :count] for row, count in enumerate(counts)]
