"""Registers the attention hook and the mask hook with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attend
from ._masks import make_mask


def register() -> None:
    """Makes `attn_implementation="accel"` available. A second call changes nothing."""
    AttentionInterface.register("accel", attend)
    # Without a mask hook, transformers silently drops every mask.
    AttentionMaskInterface.register("accel", make_mask)
