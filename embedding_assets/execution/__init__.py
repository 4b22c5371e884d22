"""Finding what is stale and building it, with or without Dagster."""
