"""Loading and calling each kind of model. Importing any module here imports torch."""
