"""The host's side of a launch: compiling, arguments and scratch memory."""
