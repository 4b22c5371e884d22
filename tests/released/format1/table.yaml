name: table
source:
  kind: table
  path: photos.csv
  key: id
  images: {image: "img/{file}"}
  texts: {caption: [caption, alt], title: title}
  require: year
  values: {label: {column: year, map: {"2020": 1}, default: 0}}
store: stores/table
shard_size: 6
text_embeddings:
  clip_text: {model: models/clip, fields: caption}
  tokens: {model: models/bert, output: tokens, layer: -2, max_length: 12, dtype: float16}
image_embeddings:
  clip_image: {model: models/clip}
  patches: {model: models/clip, output: tokens, only: kept}
filters:
  - {kind: image_size, min_side: 16}
  - {kind: text_length, min: 4}
  - {kind: caption_similarity, image: clip_image/image, text: clip_text/caption, threshold: -0.9}
  - {kind: prompts, column: clip_image/image, prompts: [a logo], threshold: 0.99}
  - {kind: linear_head, column: clip_image/image, path: models/head.safetensors, normalize: true}
  - {kind: duplicates, column: clip_image/image, threshold: 0.9999}
  - {kind: top_fraction, score: linear_head, fraction: 0.8}
exports:
  tars: {kind: webdataset, path: out/tars, scores: true, arrays: {clip.npy: clip_image/image}}
  repacked: {kind: webdataset, path: out/repacked, repack: 4, arrays: {p.npy: patches/image}}
  vectors: {kind: parquet, path: out/vectors, arrays: {text: clip_text/caption}}
  one_file:
    kind: embeddings_h5
    path: out/all.h5
    arrays: {states: tokens/title, ids: "tokens/title:input_ids"}
    columns: {label: int64}
  per_sample: {kind: sample_h5, path: "out/each/{id}.h5", arrays: {t: tokens/caption}, text_slots: 4}
