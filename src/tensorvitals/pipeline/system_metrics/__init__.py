"""CPU, memory, disk, network and GPU, as metrics."""
