"""Flags that several commands share."""

import argparse
from dataclasses import replace

import torch

import accel
from accel._samples.caches import CACHES
from accel._samples.workload import Workload
from .model import read_shape

_DTYPES = {
    "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32,
    "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32,
}  # fmt: skip
_MODEL_FLAGS = (
    "model", "heads", "kv_heads", "head_dim", "dtype", "queries", "page_size", "cache", "mla",
)  # fmt: skip


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model's shape")
    from_config = "a Hugging Face model, whose config gives the defaults of the flags below"
    group.add_argument("--model", metavar="NAME_OR_FOLDER", help=from_config)
    group.add_argument("--heads", type=positive, help="query heads (default: 32)")
    group.add_argument("--kv-heads", type=positive, help="default: 8, or --heads if that is given")
    group.add_argument("--head-dim", type=positive, help="default: 128")
    group.add_argument("--dtype", choices=_DTYPES, help="default: bf16")
    group.add_argument("--queries", type=positive, help="queries in a sequence (default: 1)")
    group.add_argument("--page-size", type=positive, help="default: a dense cache")
    group.add_argument("--cache", choices=CACHES, help="a quantised cache (default: a plain one)")
    group.add_argument("--mla", type=positive, metavar="N", help="V is the first N elements of K")


def add_lengths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch", type=positive, help="sequences")
    parser.add_argument("--keys", type=positive, help="keys in a sequence")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: the accelerator's)")


def has_model(arguments: argparse.Namespace) -> bool:
    return any(getattr(arguments, flag) is not None for flag in _MODEL_FLAGS)


def workload(arguments: argparse.Namespace, lens: tuple[int, ...]) -> Workload:
    if arguments.model is not None:
        given = {name: value for name, value in vars(arguments).items() if value is not None}
        arguments = argparse.Namespace(**vars(arguments) | read_shape(arguments.model) | given)
        if arguments.dtype not in (None, *_DTYPES):
            raise ValueError(f"--model: its dtype is {arguments.dtype}; give --dtype")
    heads, kv_heads = arguments.heads or 32, arguments.kv_heads or arguments.heads or 8
    if heads % kv_heads:
        raise ValueError(f"--heads: expected a multiple of --kv-heads {kv_heads}, got {heads}")
    dtype, head_dim = _DTYPES[arguments.dtype or "bf16"], arguments.head_dim or 128
    queries, page_size = arguments.queries or 1, arguments.page_size or 0
    cache, value_dim = arguments.cache, arguments.mla or 0
    if value_dim > head_dim:
        raise ValueError(f"--mla: expected at most --head-dim {head_dim}, got {value_dim}")
    model = Workload((1,), heads, kv_heads, head_dim, dtype, queries, page_size, cache, value_dim)
    model.call("meta")  # Raises for a head size that the format cannot hold.
    return replace(model, lens=lens)


def device(arguments: argparse.Namespace) -> torch.device:
    """The device that `--device` names, which is also made the current device."""
    typed = arguments.device
    accelerator = accel.get_accelerator(int(typed) if typed and typed.isdigit() else typed)
    chosen = torch.empty(0, device=accelerator.device()).device
    if chosen.index is not None:
        accelerator.set_device(chosen.index)
    return chosen
