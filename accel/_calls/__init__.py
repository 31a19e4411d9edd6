"""The arguments of each op as one record, and their validation."""
