"""Tells when the user is capturing a CUDA graph, which our launches must stay out of."""

import torch


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
