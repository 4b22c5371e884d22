# The demo: keep the captions that match their photo, and pack the result for training.
# Edit a caption in captions.csv and run again: only that row is computed.
name: demo
source:
  kind: table
  path: captions.csv
  key: id
  images: {image: "photos/{file}"}
  texts: {caption: [caption, second_caption]}
store: store
shard_size: 5
text_embeddings:
  siglip_text: {model: google/siglip-base-patch16-224, fields: [caption]}
image_embeddings:
  siglip_image: {model: google/siglip-base-patch16-224, fields: [image]}
filters:
  - kind: caption_similarity
    image: siglip_image/image
    text: siglip_text/caption
    threshold: 0.04
exports:
  filtered_shards:
    kind: webdataset
    path: shards
    arrays: {siglip.npy: siglip_image/image}
