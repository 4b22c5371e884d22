# To embed each scene of a video, in place of the whole:
# clips:
#   shot: {scenes: true, min_seconds: 1}
video_embeddings:
  siglip_video:
    model: google/siglip-base-patch16-224  # A hub name or a local folder.
    frames: {count: 8}  # Or {fps: 2}, or {every: 10}.
exports:
  filtered_shards:
    kind: webdataset
    path: shards
    arrays: {siglip.npy: siglip_video/video}
