"""What the tests share: tiny models, small datasets, and a pipeline to drive."""
