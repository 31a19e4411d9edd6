"""Reads the shape of a model's attention from its Hugging Face config."""

from typing import Any


def read_shape(name: str) -> dict[str, Any]:
    """The values of the shape flags that the config gives. `name` is a model, folder or file."""
    try:
        from transformers import AutoConfig
    except ImportError as error:
        raise ValueError(f"--model: reading a config needs transformers ({error})") from None
    try:
        whole = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers and its hub client raise many types.
        raise ValueError(f"--model: cannot read the config of {name}: {error}") from None

    config = whole.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        raise ValueError(f"--model: {name} has no single number of attention heads")
    dtype = config.dtype or whole.dtype
    shape = {"heads": heads, "dtype": dtype and str(dtype).removeprefix("torch.")}
    if rank := getattr(config, "kv_lora_rank", None):
        return shape | {"kv_heads": 1, "head_dim": rank + config.qk_rope_head_dim, "mla": rank}
    dim = getattr(config, "head_dim", None) or getattr(config, "d_kv", None)
    return shape | {"kv_heads": _kv_heads(config), "head_dim": dim or config.hidden_size // heads}


def _kv_heads(config: Any) -> Any:
    if getattr(config, "new_decoder_architecture", False):  # Falcon then ignores `multi_query`.
        return config.num_kv_heads
    if getattr(config, "multi_query", False):
        return 1
    return getattr(config, "num_key_value_heads", None)
