"""One-line explanations of why a kernel failed to import, compile or load."""


class KnownFailure(RuntimeError):
    """A cached failure, raised again. Its message already came from `root_cause`."""


def root_cause(error: BaseException) -> str:
    """One line that names the root cause of `error`, and the fix if one is known."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, KnownFailure):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    cause = f"{type(error).__name__}: {lines[-1][:200]}"
    if "compiler" in cause or "CalledProcessError" in cause:
        cause += " (Triton needs a C compiler, on PATH or in CC, and Python's headers)"
    return cause
