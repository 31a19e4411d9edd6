"""The forward pass for Hopper GPUs, in Gluon: prefill, mixed steps and wide MLA."""
