name: links
source:
  kind: table
  path: links.csv
  key: id
  images: {image: "{url}"}
  texts: {caption: caption}
download: {allow_private: true}
store: stores/links
shard_size: 5
generated_texts:
  described: {kind: "own_models:Corner", fallback_for: caption}
text_embeddings:
  clip_text: {model: models/clip}
image_embeddings:
  clip_image: {model: models/clip}
filters:
  - {kind: exclude, keys: takedowns.txt, column: clip_image/image, threshold: 0.99999}
  - {kind: duplicates}
splits: {train: 0.7, val: 0.3}
exports:
  tars: {kind: webdataset, path: out/tars, arrays: {clip.npy: clip_image/image}}
  shuffled: {kind: webdataset, path: out/shuffled, repack: 4, shuffle: true, split: train}
  vectors: {kind: parquet, path: out/vectors, arrays: {text: clip_text/described}, columns: [label]}
  hub: {kind: huggingface, path: out/hub}
