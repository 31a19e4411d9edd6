"""Decoding and encoding quantised codes inside a kernel."""
