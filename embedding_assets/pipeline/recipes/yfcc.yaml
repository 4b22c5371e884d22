# DINOv2 vectors packed with geotagged photos, for nicolas-dufour/plonk.
name: yfcc
source:
  kind: table
  path: csv
  key: photo_id
  images: {image: "{hash[0:3]}/{hash[3:6]}/{hash}.jpg"}
  require: [latitude, longitude]
store: store
shard_size: 10000
limits:
  max_failed_share: 0.9  # Missing images are usual here.
image_embeddings:
  dinov2:
    model: facebook/dinov2-with-registers-large
    precision: float32  # `auto` uses bfloat16 on a GPU.
    transform:
      crop: square
      crop_rounding: half_even
      resize: 336
      interpolation: bicubic
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      exif: ignore  # `apply` turns rotated photos upright.
      alpha: drop  # `white` blends transparency on white.
exports:
  filtered_shards:
    kind: webdataset
    path: shards
    digits: 4
    image_extension: jpg
    arrays: {dinov2_vitl14_registers.npy: dinov2/image}
