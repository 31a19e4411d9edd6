"""torch's `scaled_dot_product_attention`, served by accel wherever accel does better."""

from ._function import scaled_dot_product_attention
from ._override import override

__all__ = ["override", "scaled_dot_product_attention"]
