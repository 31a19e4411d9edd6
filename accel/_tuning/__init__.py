"""Tuning tables: which tiles and launch settings a kernel gets on a device."""
