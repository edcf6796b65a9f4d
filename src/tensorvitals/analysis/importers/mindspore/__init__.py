"""MindSpore's dumps: tensors, their statistics and the graph. MindSpore itself is not needed."""
