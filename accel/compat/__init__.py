"""Fronts: other libraries' interfaces, implemented with accel's public functions."""
