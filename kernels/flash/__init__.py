"""FlashAttention, for prefill and training."""
