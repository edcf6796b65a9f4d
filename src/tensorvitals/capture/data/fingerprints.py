"""Computes a fingerprint of each sample of a batch, on the batch's device."""

import torch
from torch import Tensor

MAX_SAMPLES = 128
_MAX_VALUES = 1024  # of each sample, at even distances
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def sample_fingerprints(batch: Tensor, batch_dim: int) -> Tensor:
    """Return an integer for each of the first samples. Call this within `unobserved`.

    The arithmetic is on integers, so a sample's fingerprint does not depend on its row.
    """
    samples = batch.detach().movedim(batch_dim, 0)[:MAX_SAMPLES]
    values = samples.reshape(len(samples), -1)
    values = values[:, :: values.shape[1] // _MAX_VALUES | 1]
    if values.is_floating_point():
        values = values.float().view(torch.int32)
    keys = torch.arange(1, values.shape[1] + 1, device=values.device) * _MULTIPLIERS[0]
    keys = (keys ^ (keys >> 29)) * _MULTIPLIERS[1] | 1
    return (values.long() * keys).sum(1) >> 12  # so that float64 holds it exactly
