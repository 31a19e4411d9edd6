"""The public functions, each of which finds its op and calls it."""
