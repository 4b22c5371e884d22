"""A user's program against the first release. It uses every public Python name.

It runs in a copy of the fixture. Never edit it to follow the code.
"""

import os
import pickle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from embedding_assets import (
    EmbeddingAssetsError,
    PipelineError,
    build_definitions,
    load_encoder,
    open_dataset,
    plugins,
)


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


data = open_dataset(pipeline_file="table.yaml")
assert "clip_image/image" in data.columns
table = data.table()
assert list(table.columns[:4]) == ["key", "shard", "status", "reason"]
kept = sorted(table.query("status == 'kept'")["key"])

vector = data.get(key="p00", column="clip_image/image")
ids = data.get("p00", "tokens/caption", item=1, array="input_ids")
assert np.array_equal(ids, data.get("p00", "tokens/caption:input_ids", item=1))
assert raises(KeyError, lambda: data.get("absent", "clip_image/image"))
assert raises(EmbeddingAssetsError, lambda: data.get("p00", "absent/image"))
assert raises(PipelineError, lambda: open_dataset("absent.yaml"))
assert issubclass(PipelineError, EmbeddingAssetsError)

samples = pickle.loads(pickle.dumps(data.torch(columns=["clip_image/image"])))
batch = next(iter(torch.utils.data.DataLoader(samples, batch_size=len(samples))))
assert sorted(batch["key"]) == kept
assert np.array_equal(batch["clip_image/image"][0], data.get(batch["key"][0], "clip_image/image"))

hits = data.search(image="img/p00.png", k=2, column="clip_image/image")
assert list(hits.columns) == ["key", "score", "status", "text"]
assert hits["key"][0] == "p00"
assert data.search(text="a red kite", k=1, column="clip_text/caption")["key"][0] == "p00"

images = load_encoder(pipeline="table.yaml", name="clip_image", device="cpu")
file = Path("img/p00.png")
for row in images.encode([file, file.read_bytes(), Image.open(file)])["embedding"]:
    np.testing.assert_allclose(row, vector, atol=1e-4)
texts = load_encoder("wit", "clip_text", model="models/clip")
encoded = texts.encode(inputs="kite", prefix="a red ", tensors="torch")["embedding"]
np.testing.assert_allclose(encoded[0].numpy(), data.get("p00", "clip_text/caption"), atol=1e-4)

row = plugins.Row(key="k", texts={"caption": "a"}, images={"image": "k.png"}, metadata={"n": 1})
sample = plugins.Sample(key=row.key, texts={}, metadata={}, scores={}, arrays={}, read_image=bytes)
assert sample.key == "k"
assert (plugins.Source.text_fields, plugins.Source.image_fields) == (("caption",), ("image",))
# own_kinds.py extends Source, TextEncoder, ImageEncoder, Filter and Export.
assert load_encoder("plugin.yaml", "letters").encode("banana")["embedding"].tolist() == [[3, 0, 0]]

keys = build_definitions(pipeline_file="table.yaml").resolve_asset_graph().get_all_asset_keys()
assert "table/image_embeddings/clip_image" in {key.to_user_string() for key in keys}
os.environ["EMBEDDING_ASSETS_PIPELINES"] = "table.yaml"
from embedding_assets.definitions import defs  # noqa: E402

assert defs.resolve_asset_graph().get_all_asset_keys() == keys
print("The program ran to its end.")
