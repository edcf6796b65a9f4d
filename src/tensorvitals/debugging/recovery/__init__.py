"""Carries out `on_fault="recover"`: skips bad batches, restores snapshots and lowers the rate."""
