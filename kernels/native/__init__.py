"""The C++ kernels for CPUs, with the code that builds and calls them."""
