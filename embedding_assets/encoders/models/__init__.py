"""Private. Loaded models. Importing any module here imports torch."""
