"""The attention probe: the largest logit and the entropy of each head."""
