"""The parts that the attention kernels share, and the kernel that merges partial results."""
