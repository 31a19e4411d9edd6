"""Registers the hooks for attention, masks, experts and saved MXFP models with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from ._attention import attend
from ._masks import make_mask
from ._weights.experts import IMPLEMENTATION, run_experts
from ._weights.quantizer import register_method


def register() -> None:
    """Makes `attn_implementation="accel"` available, and lets MXFP models be saved and loaded.

    A second call changes nothing.
    """
    AttentionInterface.register("accel", attend)
    # Without a mask hook, transformers silently drops every mask.
    AttentionMaskInterface.register("accel", make_mask)
    ExpertsInterface.register(IMPLEMENTATION, run_experts)
    register_method()
