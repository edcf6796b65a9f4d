"""Reads DDP's private bucket state. None of these functions starts a collective."""

from typing import Any

from torch import nn

DEFAULT_CAPS = [2**20, 25 * 2**20]  # the first bucket's, then the others'


def reduced_parameters(ddp: Any) -> list[nn.Parameter]:
    """Return the parameters as the reducer numbers them."""
    named = ddp.module.named_parameters()
    return [
        one for name, one in named if one.requires_grad and name not in ddp.parameters_to_ignore
    ]


def bucket_caps(ddp: Any) -> list[int]:
    """Return each bucket's cap in bytes. The last cap applies to all later buckets."""
    if listed := getattr(ddp, "bucket_bytes_cap_list", None):
        return list(listed)
    return DEFAULT_CAPS if ddp.bucket_bytes_cap_default else [ddp.bucket_bytes_cap]


def rebuilt_buckets(ddp: Any) -> list[list[int]] | None:
    """Return the parameters of each bucket, once DDP has put them in the order they are ready."""
    text = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices")
    return [list(map(int, bucket.split())) for bucket in text.split(",")] if text else None
