text_embeddings:
  siglip_text:
    model: google/siglip-base-patch16-224
    # empty_text: encode  # Keeps the samples that have no caption.
image_embeddings:
  siglip_image:
    model: google/siglip-base-patch16-224  # A hub name or a local folder.
# To drop the captions that do not match their image:
# filters:
#   - kind: caption_similarity
#     image: siglip_image/$image
#     text: siglip_text/$text
#     threshold: 0.04  # For SigLIP. CLIP's usual threshold is 0.26.
exports:
  filtered_shards:
    kind: webdataset
    path: shards
    arrays: {siglip.npy: siglip_image/$image}
