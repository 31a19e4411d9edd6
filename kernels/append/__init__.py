"""The kernel that writes new tokens into a cache."""
