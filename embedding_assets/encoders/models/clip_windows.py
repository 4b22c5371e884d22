"""Runs CLIP on more than 75 tokens, in windows, with the arithmetic of kohya-ss/sd-scripts."""

import torch

_WINDOW = 75


def into_windows(ids: torch.Tensor, end_token: int, pad_token: int) -> torch.Tensor:
    """Cut padded rows of 75n + 2 ids into n rows of 77 each, with the row's first and last id."""
    middles = ids[:, 1:-1].reshape(-1, _WINDOW)
    first, last = (ids[:, [n]].repeat_interleave(len(middles) // len(ids), 0) for n in (0, -1))
    if pad_token != end_token:  # A window must still have an end token, where its vector is read.
        is_full = (middles[:, -1:] != end_token) & (middles[:, -1:] != pad_token)
        last = torch.where(is_full, end_token, last)
        starts = torch.where(middles[:, :1] == pad_token, end_token, middles[:, :1])
        middles = torch.cat([starts, middles[:, 1:]], 1)
    return torch.cat([first, middles, last], 1)


def joined(output: torch.Tensor, rows: int) -> torch.Tensor:
    """Join the windows' outputs into one result per text. Hidden states are concatenated, and a
    pooled vector is taken from the first window."""
    windows = torch.unflatten(output, 0, (rows, -1))
    if output.ndim == 2:
        return windows[:, 0]
    return torch.cat([windows[:, 0, :1], windows[:, :, 1:-1].flatten(1, 2), windows[:, -1, -1:]], 1)
