"""Puts a failure to import, compile or load a kernel into words."""


class KnownFailure(RuntimeError):
    """One that has happened before. Its message is already a `root_cause`."""


def root_cause(error: BaseException) -> str:
    """One line that names the root cause, and the cure where it is a known one."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, KnownFailure):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    cause = f"{type(error).__name__}: {lines[-1][:200]}"
    if "compiler" in cause or "CalledProcessError" in cause:
        cause += " (Triton needs a C compiler, on PATH or in CC, and Python's headers)"
    return cause
