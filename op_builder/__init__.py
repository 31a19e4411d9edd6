"""The op builders and their backends. Reach them through `accel.get_accelerator()`."""
