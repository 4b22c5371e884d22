"""Datasets as they are published: Parquet with images, annotations, and web addresses."""
