"""An example plug-in for accel: one op and one vendor."""
