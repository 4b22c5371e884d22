name: wrong
source: {kind: folder, path: photos}
store: store
text_embeddings:
  text: {model: uncased}
image_embeddings:
  image: {model: uncased}
filters:
  - {kind: prompts, column: image/image, prompts: [A Logo]}
exports:
  tars: {kind: webdataset, path: tars, arrays: {i.npy: image/image, t.npy: text/caption}}
