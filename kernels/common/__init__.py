"""Triton helpers that belong to no particular op."""
