name: tars
source: {kind: webdataset, path: input_tars}
store: stores/tars
preprocess: {cache_pixels: false}
text_embeddings:
  sentence: {model: models/sentence}
  pinned: {model: example/tiny-bert, pooling: mean, normalize: true}
image_embeddings:
  squares:
    model: models/clip
    transform: {resize: 16, crop: square, interpolation: bilinear, mean: 0.5, std: 0.5}
exports:
  tars: {kind: webdataset, path: out/from_tars, arrays: {s.npy: sentence/caption}}
