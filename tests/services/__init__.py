"""Real Ray, S3 and PostgreSQL servers. A missing one is a failure."""
