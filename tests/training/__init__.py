"""From the store to a training run: splits, shuffled exports and reading."""
