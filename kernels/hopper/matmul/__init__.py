"""MXFP4 weights by bf16 rows on Hopper, dense or grouped."""
