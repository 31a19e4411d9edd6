"""vLLM's attention backend `ACCEL`. vLLM calls `register` through an entry point."""

from ._register import register

__all__ = ["register"]
