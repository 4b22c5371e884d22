"""Private. The core: what is stale, and bringing it up to date. It runs without Dagster."""
