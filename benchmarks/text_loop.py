"""A plain tokenizer and pyarrow loop, from Parquet to Parquet, with a model that costs nothing.

Run it as `python text_loop.py MODEL IN OUT`.
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH = 1024


def loop(model: str, source: str, out: str) -> None:
    from transformers import AutoTokenizer

    tokenizer, writer = AutoTokenizer.from_pretrained(model), None
    for batch in pq.ParquetFile(source).iter_batches(BATCH):
        texts = batch["text"].to_pylist()
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        total = (inputs["input_ids"] * inputs["attention_mask"]).sum(1, keepdims=True)
        vectors = (total * np.arange(1, 148) % 251).astype(np.float32)
        batch = batch.append_column("v", pa.FixedSizeListArray.from_arrays(vectors.ravel(), 147))
        writer = writer or pq.ParquetWriter(out, batch.schema)
        writer.write_batch(batch)
    writer.close()


if __name__ == "__main__":
    loop(*sys.argv[1:])
