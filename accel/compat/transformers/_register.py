"""Makes the implementation known to transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attend
from ._masks import make_mask


def register() -> None:
    """Makes `attn_implementation="accel"` available. A second call changes nothing."""
    AttentionInterface.register("accel", attend)
    # Without a mask hook, transformers drops every mask and says nothing.
    AttentionMaskInterface.register("accel", make_mask)
