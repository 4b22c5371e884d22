name: probe
source:
  kind: table
  path: photos.csv  # with the columns file and label
  key: file
  images: {image: "{file}"}
store: store
image_embeddings:
  dino: {model: facebook/dinov2-small}
filters:
  - {kind: duplicates}
splits: {train: 0.8, val: 0.2}
