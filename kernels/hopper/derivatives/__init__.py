"""The backward pass and the JVP on Hopper, built from the forward kernel's roles."""
