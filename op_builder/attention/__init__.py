"""The attention op, which the split-K and FlashAttention builders both load."""
