"""Loads a checkpoint whose weights are block-scaled, without expanding them."""

import copy
import os
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationMethod

from .._register import register
from .quantizer import METHOD, MXConfig

_FINDING_FILES = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
    "trust_remote_code",
)  # fmt: skip


def load_mx(
    name: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **options: Any
) -> Any:
    """`model_class.from_pretrained(name, **options)`, with the weights kept in MXFP4 or MXFP8.

    The checkpoint is gpt-oss's, or one that was saved after `quantize_model`.
    """
    register()
    if options.get("quantization_config") is not None:
        raise ValueError("quantization_config: expected none, as load_mx takes the checkpoint's")
    finding = {key: options[key] for key in _FINDING_FILES if key in options}
    config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(
        name, **finding
    )
    stored = dict(getattr(config, "quantization_config", None) or {})
    method = stored.get("quant_method")
    if method == QuantizationMethod.MXFP4 and config.model_type == "gpt_oss":
        # transformers keeps that method's name for its own loader, so describe the file as ours.
        experts = (f"model.layers.{n}.mlp.experts" for n in range(config.num_hidden_layers))
        modules = {
            f"{module}.{projection}": "mxfp4"
            for module in experts
            if should_convert_module(module, stored.get("modules_to_not_convert"))
            for projection in ("gate_up_proj", "down_proj")
        }
        config.quantization_config = MXConfig(modules).to_dict()
    elif method != METHOD:
        raise ValueError(
            f"{name}: expected gpt-oss in MXFP4, or a model saved after quantize_model, got a "
            f"{config.model_type} whose quant_method is {method!r}"
        )
    return model_class.from_pretrained(name, config=config, **options)
