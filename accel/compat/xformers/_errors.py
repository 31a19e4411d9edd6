"""An error that callers of xformers already catch."""


class FailedCheck(ValueError, AssertionError):
    """A bad argument that xformers rejects with an `assert`."""
