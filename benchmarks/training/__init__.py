"""Benchmarks of derivatives."""
