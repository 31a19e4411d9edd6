"""Estimates a row that nobody measured, from the card's sizes and the class of the call.

The rules are those that the H100's and H200's measured rows follow. Only the compiler knows how
many registers a setting needs, so each estimate comes with leaner ones to try if it spills.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from accel._platform.device import Device, capabilities
from accel._platform.vendor import Options
from accel._platform.vendors import find_vendor
from .config import MIN_TILE, WHOLE_HEAD, Config
from .kernels import TuningKey, honoured
from .table import Row

TALL_TILE = 256
"""The largest `block_m` of a matmul: the rows of x in one tile."""

_LATENCY_NS = 1800  # Of a load while memory is saturated. Times the bandwidth: bytes in flight.
_TILE_BYTES = 32 << 10  # Enough of K and V to hide a tile's barriers and reductions.
_WARP_TILE_BYTES = 8 << 10  # The same for a single warp, which has no barriers.
_BUSY_THREADS = 256  # Enough to keep a compute unit's schedulers issuing instructions.
_EPILOGUE_BYTES = 4200  # The Hopper matmul's barriers, and its room to transpose a result.
_MOST_CONFIGS = 7  # Each that is tried costs a first call one compile.
_WIDEST = 512  # MLA's V is the first 512 of K's 576 elements.


def estimate(device: Device, op: str, key: TuningKey) -> Row:
    fields = dict(key)
    if op == "splitk_attn":
        configs = _splitk(device, key)
    elif op == "scaled_matmul":
        configs = _matmul(device, fields)
    else:
        configs = _flash(device, _FLASH_TENSORS[op], fields)
    likely = capabilities(device).likely_options[0]
    first, *leaner = (
        replace(x, options=honoured(op, find_vendor(device.vendor), likely + x.options))
        for x in itertools.islice(configs, _MOST_CONFIGS)
    )
    return Row(op, key, first, None, f"model of {device.arch}", tuple(leaner))


def cache_bits(key: TuningKey) -> int:
    return int(dict(key)["cache"].removesuffix("-bit"))


def key_bytes(key: TuningKey) -> int:
    """The bytes of a key and its value, as a power of two."""
    head_dim: int = dict(key)["head_dim"]
    return (_WIDEST if head_dim > _WIDEST else 2 * head_dim) * cache_bits(key) // 8


def splitk_stages(device: Device, key: TuningKey, ahead: int) -> int:
    """With a paged cache, an asynchronous pipeline spends half its stages loading page numbers."""
    return 1 + ahead * (2 if dict(key)["paged"] and capabilities(device).has_async_copy else 1)


def _floor(size: float, least: int = 1) -> int:
    """The power of two at or below `size`."""
    return max(least, 1 << max(int(size), 1).bit_length() - 1)


def _registers(device: Device) -> int:
    """A thread's registers, as a power of two."""
    return _floor(capabilities(device).thread_registers + 1)


def _programs_for_bandwidth(device: Device, in_flight: int) -> int:
    """How many programs, each waiting for `in_flight` bytes, saturate a compute unit's share."""
    return -(-capabilities(device).unit_bandwidth * _LATENCY_NS // in_flight)


def _splitk(device: Device, key: TuningKey) -> Iterator[Config]:
    """Decode must keep enough bytes in flight, and if quantised also enough warps at work."""
    arch, lanes, registers = capabilities(device), device.warp_size, _registers(device)
    bits, head_dim = cache_bits(key), dict(key)["head_dim"]
    is_quantised, width = bits < 16, min(head_dim, _WIDEST)
    # The output's sums may take a quarter of a thread's registers, and are better off with half
    # that. More rows gain nothing in fp32, which has no matrix units, and soon spill if quantised.
    most_rows = min(_BUSY_THREADS * registers // 4 // width, {32: 16, 16: 64}.get(bits, 32))
    rows = max(MIN_TILE, min(dict(key)["rows"], most_rows))
    threads = 4 * lanes if rows * width <= lanes * registers // 2 else _BUSY_THREADS

    if not arch.has_async_copy:  # A tile waits in registers, and is decoded there.
        keys = max(threads * registers, _TILE_BYTES) // (8 * width * max(bits // 16, 1))
    elif is_quantised and rows == MIN_TILE and rows * width <= lanes * registers // 4:
        threads, keys = lanes, _WARP_TILE_BYTES // key_bytes(key)
    else:
        keys = max(_TILE_BYTES // key_bytes(key), 8 * threads // lanes)  # 8 keys for each warp.
    ahead = 2 * arch.has_async_copy
    room = (device.shared_memory - 4 * rows * width) // (max(ahead, 1) * key_bytes(key))
    keys = _floor(min(keys, room, threads * registers // 8 // rows), MIN_TILE)
    piece = (
        64 if head_dim * arch.tile_copies >= 4 * registers + _WIDEST * arch.has_async_copy else 0
    )

    # Without maxnreg, ptxas may spill a few registers to fit a program that is never launched.
    options: Options = (("maxnreg", arch.thread_registers),)
    stages = splitk_stages(device, key, ahead)
    while True:
        in_flight = keys * key_bytes(key) * max(ahead, 1)
        # With no pipeline, one program loads while another computes.
        fewest = _BUSY_THREADS // threads if is_quantised and ahead else 1 if ahead else 2
        wanted = max(fewest, _programs_for_bandwidth(device, in_flight))
        programs = min(wanted, _floor(device.shared_memory / (in_flight + 4 * rows * width)), 8)
        yield Config(rows, keys, threads // lanes, stages, programs, options, piece or WHOLE_HEAD)
        if threads < 4 * lanes:
            threads, keys = 2 * threads, 2 * keys
        elif keys > MIN_TILE and (
            not ahead or threads >= _BUSY_THREADS or keys * lanes > 16 * threads
        ):
            keys //= 2
        elif threads < _BUSY_THREADS:
            threads *= 2
        elif rows > MIN_TILE:
            rows //= 2
        elif not piece:
            piece = 64
        elif threads < 16 * lanes and not arch.has_async_copy:
            threads *= 2
        elif piece > 32:
            piece = 32
        else:
            return


class _Tensors(NamedTuple):
    """How many tiles of each kind a FlashAttention program holds."""

    sums: int
    scores: int
    resident: int
    """Inputs that the program loads once: Q, or for dK and dV, K and V."""
    streamed: int
    owns_keys: bool = False


_FLASH_TENSORS = {
    "flash_forward": _Tensors(1, 1, 1, 2),
    "flash_backward_q": _Tensors(1, 2, 2, 2),
    "flash_backward_kv": _Tensors(2, 2, 2, 2, owns_keys=True),
    "flash_jvp": _Tensors(2, 2, 2, 4),
}


def _flash(device: Device, tiles: _Tensors, fields: dict[str, Any]) -> Iterator[Config]:
    """Prompts want the largest tiles that fit. A program loops in `step`s for its `owned` rows."""
    arch, registers, dim = capabilities(device), _registers(device), fields["head_dim"]
    is_fp32, is_paged = fields["cache"] == "32-bit", fields.get("paged", False)

    def live(step: int) -> int:
        """The registers of each of the two threads that hold a row."""
        operands = 0 if arch.has_async_mma else tiles.resident * dim * arch.tile_copies // 2
        return int(tiles.sums * dim + tiles.scores * step + operands) // 2

    def shared(owned: int, step: int, stages: int) -> int:
        rows = tiles.resident * owned + (stages - (not arch.has_async_mma)) * tiles.streamed * step
        return int(2 * dim * (rows if arch.has_async_copy else max(owned, step)))

    most_warps = _BUSY_THREADS // device.warp_size
    owned, warps = 128, most_warps
    step = min(registers // 2 // tiles.scores, dim if arch.has_async_mma and not is_paged else 64)
    if is_fp32:
        owned = step = _floor(2048 // dim, MIN_TILE)
        warps = 4
    elif tiles.sums * dim > 1.5 * registers:  # The sums alone would fill two threads' registers.
        owned, warps = 128 // tiles.streamed, max(4, 16 // tiles.streamed)
    else:
        while step > 2 * MIN_TILE and live(step) > 0.75 * registers:
            step //= 2
        # Of two programs on a compute unit, one has the matrix units while the other has a softmax.
        has_two = tiles.sums > 1 and 2 * shared(64, step, 2) <= device.shared_memory
        # Asynchronous products lose more from a step under 64 than from a single warp group.
        is_cramped = dim <= 128 and shared(owned, min(step, 64), 2) > device.shared_memory
        if has_two or (arch.has_async_mma and is_cramped):
            owned, warps = 64, 4
    while shared(owned, step, 2) > device.shared_memory and owned > MIN_TILE:
        if step > MIN_TILE and 4 * step > owned:
            step //= 2
        else:
            owned, warps = owned // 2, 4 if arch.has_async_mma else warps
    is_capped = arch.has_async_mma and warps == most_warps and live(step) <= 3 * registers // 8
    programs = 2 if is_capped or warps < most_warps else 1
    stages = 3 if programs * shared(owned, step, 3) <= device.shared_memory else 2
    stages = stages if arch.has_async_copy and not is_fp32 else 1

    flags: Options = ()
    if arch.has_async_mma and not (is_fp32 or is_paged):
        flags = (("cudnn", True), *(("descriptors", True),) * (dim > 64 and arch.has_wgmma))
    cap = registers // 2 if is_capped else arch.thread_registers
    while True:
        block_m, block_n = (step, owned) if tiles.owns_keys else (owned, step)
        yield Config(block_m, block_n, warps, stages, 1, (*flags, ("maxnreg", cap)))
        if cap < arch.thread_registers:
            cap = arch.thread_registers
        elif step > MIN_TILE:
            step //= 2
        elif warps < 8:
            warps *= 2
        elif owned > MIN_TILE:
            owned //= 2
        else:
            return


def wgmma_stages(device: Device, config: Config, programs: int) -> int:
    """The most stages that the Hopper matmul can have, with `programs` programs on each SM."""
    if programs > 1 and config.block_m > 64:  # Two such accumulators overflow the registers.
        return 0
    # A stage has x in bf16, the codes, and a word for each scale.
    tile = config.block_k * (2 * config.block_m + config.block_n // 2 + config.block_n // 8)
    return (device.shared_memory // programs - _EPILOGUE_BYTES) // tile


def wgmma_settings(device: Device, rows: int) -> Iterator[Config]:
    """Settings that fill shared memory with the Hopper matmul's tiles, the largest first."""
    flags: Options = (("wgmma", True), *(("dequantize", True),) * (rows > TALL_TILE))
    # Beyond TALL_TILE rows, torch.matmul on decoded weights beats any shorter tile.
    heights = [rows, rows // 2] if rows == TALL_TILE else [min(rows, TALL_TILE)]
    for height, depth in itertools.product(heights, (256, 128) if rows <= 64 else (128,)):
        config = Config(height, 128, 8, 1, 1, flags, depth)
        programs = 2 if wgmma_stages(device, config, 2) >= 3 else 1
        if (stages := wgmma_stages(device, config, programs)) >= 2:
            yield replace(config, num_stages=stages, programs_per_unit=programs)


def _matmul(device: Device, fields: dict[str, Any]) -> Iterator[Config]:
    """The Gluon kernels serve MXFP4 by bf16. The portable kernel's settings follow, for fp16."""
    arch, rows = capabilities(device), fields["rows"]
    is_mxfp4 = (fields["weights"], fields["activations"]) == ("4-bit", "16-bit")
    settings = wgmma_settings(device, rows) if is_mxfp4 and arch.has_wgmma else ()
    # Two stages leave the loads exposed, so a smaller tile with three is quicker.
    hopper = sorted(settings, key=lambda x: x.num_stages < 3)[:1]
    mma = (("mma", True),) * (is_mxfp4 and arch.has_ptx and rows == MIN_TILE)
    for config in (*hopper, *_portable_matmul(device, fields)):
        yield replace(config, options=config.options + mma)


def _staged_bytes(rows: int, columns: int, depth: int, stages: int, is_weights_first: bool) -> int:
    """Shared memory for 16-bit x and 8-bit weights. `weights_first` saves a weight tile."""
    return depth * (2 * rows * stages + columns * (stages - is_weights_first))


def _portable_matmul(device: Device, fields: dict[str, Any]) -> Iterator[Config]:
    """Decoding the weights limits a matmul, so each thread decodes as many as it can hold."""
    arch, registers = capabilities(device), _registers(device)
    is_x_scaled, rows = fields["activations"] == "scaled", fields["rows"]
    bits = int(fields["weights"].removesuffix("-bit"))
    is_native = is_x_scaled and arch.scaled_mma is not None
    options: Options = (("dot_scaled", True),) * is_native
    most_rows = 128 if arch.has_async_copy or is_native else 64
    has_room = _staged_bytes(rows, 128, 128, 3, is_weights_first=True) <= device.shared_memory
    if (rows, bits, is_x_scaled) == (TALL_TILE, 8, False) and arch.has_wgmma and has_room:
        most_rows, options = rows, (("dequantize", True),)
    elif rows > most_rows and not is_native:
        # Each tile of rows would decode the weights again, so torch.matmul on a copy is quicker.
        rows, options = 64, (("dequantize", True),)
    rows = min(rows, most_rows)
    # As the product's first operand, the decoded weights stay in registers.
    is_weights_first = arch.has_async_mma and rows > 64
    options += (("weights_first", True),) * is_weights_first
    columns = 128 if rows >= 64 and not (is_x_scaled and rows == 128) else 64
    threads = 128 if arch.has_async_copy and rows * columns <= 32 * registers else _BUSY_THREADS
    weights = registers // 2 if arch.has_async_copy else registers // 4 // arch.tile_copies
    depth = min(threads * weights // max(rows, columns), 256)
    stages = 3 if arch.has_async_copy else 1
    programs = _floor(
        arch.unit_registers // threads // (registers // 2 if rows == 16 else registers)
    )

    def shared(columns: int) -> int:
        """With few rows: two tiles of x, and two of the weights with a scale for every 32."""
        return 2 * depth * (2 * rows + columns * (32 * bits + 8) // 256)

    if arch.has_async_copy and rows < 64:
        in_flight = 2 * depth * columns * bits // 8
        wanted = max(_BUSY_THREADS // threads, _programs_for_bandwidth(device, in_flight))
        programs = min(programs, wanted, _floor(device.shared_memory / shared(columns)))
        if programs == 1 and shared(2 * columns) <= device.shared_memory:
            columns, threads = 2 * columns, 2 * threads  # Two programs in one share their x.
    else:
        room = device.shared_memory
        while depth > 64 and _staged_bytes(rows, columns, depth, stages, is_weights_first) > room:
            depth //= 2
    while True:
        warps = threads // device.warp_size
        yield Config(rows, columns, warps, stages, min(programs, 4), options, max(depth, 32))
        if depth > 64:
            depth //= 2
        elif columns > 32:
            columns //= 2
        elif rows > MIN_TILE:
            rows //= 2
        else:
            return
