"""One stage for each asset: what it reads, and how it builds a partition."""
