"""Lists the source, and gives each sample its shard."""
