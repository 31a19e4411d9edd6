"""Synthetic calls, with which kernels are built ahead, checked and tuned."""
