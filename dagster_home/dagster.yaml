telemetry:
  enabled: false

# One embedding step at a time holds the GPU. Raise the limit of the `gpu` pool to run more.
concurrency:
  pools:
    default_limit: 1
    granularity: op
