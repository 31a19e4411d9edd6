"""The vLLM backend in a real vLLM, on a CPU."""
