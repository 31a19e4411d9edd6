"""Executes accel's AMD binaries without a GPU, in an interpreter of their instructions."""
