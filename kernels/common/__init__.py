"""Triton helpers that know no op."""
