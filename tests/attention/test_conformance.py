"""Seeded random calls that mix every layout and option, on every backend, against the oracle."""

import random

import pytest

from tests.support.caches import KINDS, in_kind
from tests.support.random_calls import random_call


@pytest.mark.parametrize("number", range(120))
def test_random_calls_match_the_oracle(each, number):
    q, k, v, options = random_call(random.Random(number), each.dtypes)
    each.check(q, k, v, **options)


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_equals_dequantising_first(each, kind, number):
    rng = random.Random(f"{kind} {number}")
    other = kind if number < 2 else rng.choice([*KINDS, None, None])
    sizes = [(64, 64), (128, 128), (192, 64)]
    if "int4" not in f"{kind} {other}":
        sizes += [(32, 96)] if "mxfp4" in (kind, other) else [(24, 40), (7, 9)]
    q, k, v, options = random_call(rng, each.dtypes, sizes)
    k_kind, v_kind = rng.sample([kind, other], 2)
    each.check(q, in_kind(k, k_kind, rng), in_kind(v, v_kind, rng), **options)


@pytest.mark.parametrize("number", range(12))
def test_values_that_are_the_start_of_the_keys(each, number):
    rng = random.Random(number)
    dim, value_dim = [(576, 512), (96, 64), (128, 96), (256, 32)][number % 4]
    kind = [None, "fp8", "mxfp4"][number // 4]
    q, k, _, options = random_call(rng, each.dtypes[1:], [(dim, 1)])
    k = in_kind(k, kind, rng)
    each.check(q, k, k[..., :value_dim], **options)
