"""The `Accelerator` classes, and `get_accelerator`."""
