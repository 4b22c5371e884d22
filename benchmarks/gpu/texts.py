"""Text encoders on a GPU, against the usual loops."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks import architectures, baselines, data
from benchmarks.gpu import DEVICE, HALF, TOLERANCE
from benchmarks.harness import Ours, Row, alternate, faster, require_close, timed


def pooled(folder: Path, tiny: bool, batch: int = 512) -> Iterator[Row]:
    name, vectors = architectures.bert(folder / "bert", tiny=tiny), []
    texts = data.texts(8 if tiny else 200_000, 12)
    ours = Ours(
        folder / "ours",
        source=data.text_source(folder, texts),
        text_embeddings={"bert": {"model": name, "pooling": "mean"}},
        compute={"device": DEVICE},
    )
    tokenizer, model = AutoTokenizer.from_pretrained(name), baselines.load(name, HALF, DEVICE)

    @torch.inference_mode()
    def loop() -> None:
        vectors.clear()
        for start in range(0, len(texts), batch):
            inputs = tokenizer(texts[start : start + batch], padding=True, return_tensors="pt")
            states = model(**inputs.to(DEVICE)).last_hidden_state.float()
            mask = inputs.attention_mask[..., None]
            vectors.extend(((states * mask).sum(1) / mask.sum(1)).cpu().numpy())

    seconds = alternate(
        {"ours": ours.first_run, "loop": partial(timed, loop)},
        lambda: require_close(ours.arrays("bert/caption"), vectors, TOLERANCE),
    )
    work = "BERT-base vectors, about 12 tokens"
    yield faster(work, f"a loop with batch {batch}", len(texts), *seconds.values(), 1)


def decoder(folder: Path, tiny: bool) -> Iterator[Row]:
    name, texts, counts = (
        architectures.gemma(folder / "gemma", tiny=tiny),
        data.texts(8 if tiny else 2000, 40),
        [],
    )
    encoder = {"model": name, "output": "tokens", "max_length": 256, "layer": -2}
    ours = Ours(
        folder / "decoder",
        source=data.text_source(folder, texts),
        text_embeddings={"gemma": encoder},
        compute={"device": DEVICE},
    )
    tokenizer, model = AutoTokenizer.from_pretrained(name), baselines.load(name, HALF, DEVICE)

    def loop() -> None:
        counts[:] = baselines.padded_states(folder / "loop.h5", texts, tokenizer, model, 256, -2)

    seconds = alternate(
        {"ours": ours.first_run, "loop": partial(timed, loop)},
        lambda: require_close(
            ours.arrays("gemma/caption"), baselines.real_rows(folder / "loop.h5", counts), TOLERANCE
        ),
    )
    yield faster(
        "Gemma-2-2B states, about 40 tokens",
        "the padded loop",
        len(texts),
        seconds["ours"],
        seconds["loop"],
        5,
    )
