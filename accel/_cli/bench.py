"""Run decode attention, and show its backend, its error and its speed beside torch's SDPA."""

import argparse
import functools

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import accel
from accel._calls.attention import AttentionCall
from accel._quant.cache import Cache
from accel._samples.timing import Thunk, device_microseconds, distinct_calls
from accel.op_builder.attention.compare import reference_output
from accel.op_builder.common.accuracy import TOLERANCE, relative_error
from . import flags


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_device(parser)
    flags.add_lengths(parser)
    flags.add_model(parser)


def _plain_sdpa(call: AttentionCall, keys: int) -> Thunk:
    """SDPA takes no paged or quantised cache, so it gets a dense copy, made before the timing."""

    def heads_first(given: Cache) -> Tensor:
        cache = given if isinstance(given, Tensor) else given.dequantize(call.q.dtype)
        table = call.block_table
        return (cache if table is None else cache[table].flatten(1, 2)[:, :keys]).transpose(1, 2)

    q, mask = call.q.transpose(1, 2), None
    if call.causal:
        mask = q.new_ones(q.shape[2], keys, dtype=torch.bool).tril(keys - q.shape[2])
    k, v = heads_first(call.k), heads_first(call.v)
    return functools.partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=True)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> int:
    device, keys = flags.device(arguments), arguments.keys or 8192
    batch = arguments.batch or (1 if device.type == "cpu" else 16)
    workload = flags.workload(arguments, (keys,) * batch)
    accelerator = accel.get_accelerator(device)
    op = accelerator.create_op_builder("SplitKAttentionBuilder").load()

    calls = distinct_calls(workload, device)
    first = calls[0]
    print(f"{'device:':<15}{accelerator.product_name()}\n{'workload:':<15}{workload}")
    print(op.explain(first.q, first.k, first.v, **first.options))
    thunks = [functools.partial(op.attention, x.q, x.k, x.v, **x.options) for x in calls]
    error = relative_error(thunks[0](), reference_output(first))
    limit = TOLERANCE[workload.dtype]
    print(f"{'error:':<15}{error:.1e} relative to the reference (limit {limit:.0e})")
    if not error <= limit:
        return 1

    repeats = 3 if device.type == "cpu" else 15
    own = device_microseconds(thunks, device, repeats)
    print(f"{'accel:':<15}{own:.1f} us, {workload.cache_bytes / own / 1e3:.1f} GB/s", flush=True)
    sdpa = device_microseconds([_plain_sdpa(call, keys) for call in calls], device, repeats)
    print(f"{'torch SDPA:':<15}{sdpa:.1f} us; accel is {sdpa / own:.2f}x as fast")
    return 0
