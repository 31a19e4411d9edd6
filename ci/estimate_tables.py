"""Writes the estimated split-K rows from what the compiler reports, with no GPU.

Each tuning key gets the first likely config that fits the card's shared memory without spilling
registers. Run this script in the environment of the target's lane in ci/matrix.json.
"""

from __future__ import annotations

import argparse
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from accel._calls.validate import validate
from accel._cli import pool
from accel._platform import env
from accel._platform.device import Device
from accel._samples.workload import META, Variation, Workload
from accel._tuning import table
from accel._tuning.config import Config
from accel._tuning.kernels import TuningKey
from accel._tuning.lookup import SHIPPED
from accel._tuning.table import Row
from accel.kernels.runtime.sizes import MAX_BLOCK
from accel.op_builder.attention.backends.splitk import OP, tuning_key
from accel.op_builder.common.tuning import likely_options
from accel.op_builder.splitk_attn.jobs import attention_job, coverage_cases
from accel.op_builder.splitk_attn.tune import is_quantised, key_bytes, make_config
from ci import resources

Cases = Sequence[tuple[Workload, Variation]]

# A vendor's default table has the rows of its most constrained card, without compiler options.
_DEFAULTS = {"sm86": "cuda", "gfx1100": "rocm", "arc": "xpu"}
_BYTES_IN_FLIGHT = 64 << 10  # The outstanding loads that keep one H100 SM busy.


def _likely_settings(device: Device, key: TuningKey) -> Iterator[Config]:
    """Configs to try, in order: the H100's best settings, or for AMD those of other projects.

    A setting is (KiB in a tile, warps, tiles prefetched).
    """
    traits = dict(key)
    if device.vendor == "cuda":
        settings = [(32, 4, 2), (32, 8, 2), (16, 4, 2), (16, 8, 2), (8, 8, 2), (8, 8, 1), (8, 8, 0)]
        if traits["paged"] or device.shared_memory < 128 << 10:
            settings = [(16, 4, 2), (16, 8, 2), *settings[4:]]
    elif device.warp_size == 64:
        settings = [(32, 4, 0), (16, 4, 0), (16, 8, 0), (8, 8, 0)]
    else:
        settings = [(16, 4, 0), (16, 8, 0), (8, 8, 0)]
    if is_quantised(key):  # Keep the keys per tile as for 16 bits, and try the H100's best first.
        shrink = 16 // int(traits["cache"].removesuffix("-bit"))
        settings = [(kib // shrink, warps, ahead) for kib, warps, ahead in settings]
        settings = [(16, 4, 2)] * (device.vendor == "cuda") + settings
    options = likely_options(OP, device)[0]
    configs = [make_config(device, key, *s, options) for s in [*settings, (2, 16, 0)]]
    # An accumulator of more than 64 floats for each thread leaves too few registers.
    block_m = configs[0].block_m
    while block_m >= 16:
        for config in configs:
            threads = config.num_warps * device.warp_size
            if block_m * min(traits["head_dim"], MAX_BLOCK) <= 64 * threads:
                yield replace(config, block_m=block_m)
        block_m //= 2
    for block_k in (64, 32):
        yield from (replace(config, block_m=16, block_k=block_k) for config in configs)


def _programs_per_unit(
    device: Device, key: TuningKey, config: Config, usage: resources.Usage
) -> int:
    traits = dict(key)
    tile_bytes = config.block_n * key_bytes(key)
    ahead = config.num_stages // 2 if traits["paged"] else config.num_stages - 1
    wanted = max(1, _BYTES_IN_FLIGHT // (tile_bytes * max(ahead, 1)))
    resident = device.shared_memory // max(usage.shared, 1)
    if device.vendor == "cuda" and usage.registers:
        resident = min(resident, 65536 // (usage.registers * config.num_warps * 32))
    return max(1, min(wanted, resident, 4))


def _estimate(
    device: Device, row_key: TuningKey, key: TuningKey, cases: Cases, old: Config | None
) -> Row:
    cases = list(cases)
    for config in dict.fromkeys([*filter(None, [old]), *_likely_settings(device, key)]):
        usages = []
        for case in cases:
            usages.append(resources.measure(attention_job(*case, config), device))
            if usages[-1].failure(device):
                cases.insert(0, cases.pop(cases.index(case)))  # A failed case tends to fail again.
                break
        else:
            if config == old:
                return Row(OP, row_key, config, None)
            programs = _programs_per_unit(device, key, config, usages[0])
            return Row(OP, row_key, replace(config, programs_per_unit=programs), None)
    raise ValueError(f"{device}: no setting suits {row_key}; the last {usages[-1].failure(device)}")


def _replace_rows(path: Path, device: Device, rows: list[Row]) -> None:
    old = table.read(path, device.vendor, "") if path.exists() else []
    table.write(path, [*rows, *(row for row in old if row.op != OP)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--mend", action="store_true", help="keep the rows that still suit")
    arguments = parser.parse_args()
    targets = env.parse_targets(" ".join(arguments.targets), "targets")

    cases, keys = defaultdict(list), {}
    for workload, variation in coverage_cases():
        key = row_key = tuning_key(validate(variation(workload.call(META))))
        if ("cache", "16-bit") not in key:
            # More query rows gain nothing in fp32 (no matrix units), and soon spill if quantised.
            row_key = tuple(pair for pair in key if pair[0] != "rows")
            key = tuple((name, 32 if name == "rows" else value) for name, value in key)
        cases[row_key].append((workload, variation))
        keys[row_key] = key
    order = sorted(cases)

    with pool.compilers(pool.default_workers()) as compilers:
        for device in targets:
            estimate = functools.partial(_estimate, device)
            path = SHIPPED / f"{device.arch}.json"
            old = table.read(path, device.vendor, "") if arguments.mend else []
            known = keys, cases, {row.key: row.config for row in old if row.op == OP}
            rows = list(compilers.map(estimate, order, *(map(x.get, order) for x in known)))
            _replace_rows(path, device, rows)
            if device.arch in _DEFAULTS:
                plain = [replace(row, config=replace(row.config, options=())) for row in rows]
                _replace_rows(SHIPPED / f"{_DEFAULTS[device.arch]}.json", device, plain)
            print(f"{device}: {len(rows)} rows", flush=True)


if __name__ == "__main__":
    main()
