"""Helpers that know no op and no device."""
