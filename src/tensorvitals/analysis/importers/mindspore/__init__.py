"""Reads MindSpore's dumps (tensors, statistics and graph) without MindSpore itself."""
