"""From labelled photos to a linear probe. In the folder of photos.csv and linear_probe.yaml:

embedding-assets run linear_probe.yaml && python linear_probe.py
"""

from sklearn.linear_model import LogisticRegression

import embedding_assets

data = embedding_assets.open_dataset("linear_probe.yaml")
labels = data.table(columns=["label"]).set_index("key")["label"]

keys, vectors = data.matrix("dino/image", split="train")
probe = LogisticRegression(max_iter=1000).fit(vectors, labels[keys])

keys, vectors = data.matrix("dino/image", split="val")
print(f"Accuracy on {len(keys)} held-out photos: {probe.score(vectors, labels[keys]):.1%}")
