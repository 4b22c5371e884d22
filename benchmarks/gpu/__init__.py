"""The GPU benchmark, and the device and precision that its cases share."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float32
"""What `precision: auto` gives, on a GPU that has bfloat16."""
TOLERANCE = 5e-2 if DEVICE == "cuda" else 1e-4
