"""Tells when the user is capturing a CUDA graph, which our launches must stay out of."""

import torch

_HAS_CUDA = torch.backends.cuda.is_built()


def is_capturing() -> bool:
    return _HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
