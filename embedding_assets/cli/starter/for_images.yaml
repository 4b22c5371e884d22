image_embeddings:
  siglip_image:
    model: google/siglip-base-patch16-224  # A hub name or a local folder.
exports:
  filtered_shards:
    kind: webdataset
    path: shards
    arrays: {siglip.npy: siglip_image/$image}
