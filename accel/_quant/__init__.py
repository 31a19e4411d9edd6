"""The quantised formats, and the classes that hold tensors in them."""
