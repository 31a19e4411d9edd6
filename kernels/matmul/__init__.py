"""The block-scaled matmul kernels."""
