"""Every op in plain torch. Nothing here imports Triton."""
