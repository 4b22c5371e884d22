name: hdf5
source:
  kind: hdf5
  path: groups.h5
  images: {photo: photo, tensor: tensor}
  texts: {claim: claim}
store: stores/hdf5
text_embeddings:
  padded: {model: models/bert, output: tokens, padding: keep, max_length: 8}
image_embeddings:
  clip: {model: models/clip, precision: float32}
exports:
  vectors: {kind: parquet, path: out/from_hdf5, arrays: {a: clip/photo, b: clip/tensor}}
