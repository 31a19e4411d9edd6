"""Benchmarks of whole models and engines that run on accel."""
