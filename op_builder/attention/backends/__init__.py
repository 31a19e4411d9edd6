"""The backends that can serve an attention call."""
