# mypy: ignore-errors
"""The Triton functions that generated kernels call. Triton reads annotations, so only constants have them."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from latentdrift.backend import splitmix

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))  # the interpreter has no libdevice or bfloat16

_INCREMENT = tl.constexpr(splitmix.INCREMENT)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, splitmix.MULTIPLIERS)
_FIRST_SHIFT, _SECOND_SHIFT, _THIRD_SHIFT = map(tl.constexpr, splitmix.SHIFTS)
_STREAM_COUNT, _RESAMPLING_STREAM = tl.constexpr(splitmix.STREAM_COUNT), tl.constexpr(splitmix.RESAMPLING_STREAM)
_RADIANS_PER_UNIT = tl.constexpr(math.pi * 2.0**-31)


@triton.jit
def generate_bits(key, counter):
    bits = key + (counter + 1).to(tl.uint64) * _INCREMENT
    bits = (bits ^ (bits >> _FIRST_SHIFT)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> _SECOND_SHIFT)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> _THIRD_SHIFT)


@triton.jit
def draw_normal_pair(key, step_number, lane, STREAM: tl.constexpr, PAIR_INDEX: tl.constexpr, DTYPE: tl.constexpr):
    """The samples of `backend.random`, by the Box–Muller transform."""
    pair_key = generate_bits(
        generate_bits(key, step_number * _STREAM_COUNT + STREAM), tl.full([], PAIR_INDEX, tl.int64)
    )
    bits = generate_bits(pair_key, lane)
    uniform = ((bits >> 33).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31
    radius = tl.sqrt(tl.abs(2.0 * tl.log(uniform)))
    angle = bits.to(tl.int32).to(tl.float32) * _RADIANS_PER_UNIT
    if IS_INTERPRETED:
        sine, cosine = tl.sin(angle), tl.cos(angle)
    else:  # on [−π, π] the absolute error of the hardware's approximation is below 1e-6
        sine, cosine = libdevice.fast_sinf(angle), libdevice.fast_cosf(angle)
    return (radius * sine).to(DTYPE), (radius * cosine).to(DTYPE)


@triton.jit
def draw_resampling_offset(key, step_number):
    return (generate_bits(key, step_number * _STREAM_COUNT + _RESAMPLING_STREAM) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def compute_tanh(x):
    return 1 - 2 / (tl.exp(2 * x) + 1) if IS_INTERPRETED else libdevice.tanh(x)


@triton.jit
def compute_hidden_sigmoid(x):
    """The sigmoid to an absolute error of a few units in the last place, in two special-function instructions."""
    if IS_INTERPRETED or x.dtype == tl.float64:
        result = 1 / (1 + tl.exp(-x))
    else:
        result = tl.inline_asm_elementwise(
            "{ .reg .f32 t; mul.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; add.f32 t, t, 0f3F800000; "
            "rcp.approx.ftz.f32 $0, t; }",  # the constants are −log₂ e and 1
            "=f,f",
            [x],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
    return result


@triton.jit
def apply_silu(x):
    return x * compute_hidden_sigmoid(x)


@triton.jit
def apply_tanh(x):
    return 2 * compute_hidden_sigmoid(2 * x) - 1


@triton.jit
def split_operand(x):
    """Return two bfloat16 terms that hold 16 significant bits of a float32 matrix, for the tensor cores."""
    if IS_INTERPRETED or x.dtype == tl.float64:
        high, low = x, x
    else:
        high = x.to(tl.bfloat16)
        low = (x - high.to(tl.float32)).to(tl.bfloat16)
    return high, low


@triton.jit
def multiply_matrices(x, weight_high, weight_low):
    """The weights come from `split_operand`. The relative error in float32 is about 1e-5, where TF32 has 5e-4."""
    if IS_INTERPRETED or x.dtype == tl.float64:
        product = tl.dot(x, weight_high, input_precision="ieee", out_dtype=x.dtype)
    else:
        high, low = split_operand(x)
        product = tl.dot(high, weight_high, tl.dot(high, weight_low, tl.dot(low, weight_high)))
    return product


@triton.jit
def synchronise_programs(counter, barrier_count, PROGRAM_COUNT: tl.constexpr):
    """Wait until all programs of a trajectory have arrived, and make their stores visible. They are co-resident."""
    tl.debug_barrier()
    if PROGRAM_COUNT > 1:
        tl.atomic_add(counter, 1, sem="release")
        while tl.atomic_add(counter, 0, sem="acquire") < (barrier_count + 1) * PROGRAM_COUNT:
            pass
        tl.debug_barrier()
    return barrier_count + 1


@triton.jit
def find_ancestors(offspring_ends, lane, PARTICLE_COUNT: tl.constexpr, BIT_COUNT: tl.constexpr, CACHE: tl.constexpr):
    """Return each lane's ancestor by binary search, and whether the previous lane has the same one."""
    ancestor, first_offspring = tl.zeros_like(lane), tl.zeros_like(lane)
    for bit in tl.static_range(BIT_COUNT):
        candidate = ancestor + (1 << (BIT_COUNT - 1 - bit))
        is_valid = candidate < PARTICLE_COUNT
        end = tl.load(offspring_ends + candidate - 1, is_valid, 0, cache_modifier=CACHE).to(tl.int32)
        is_before = is_valid & (end <= lane)
        ancestor, first_offspring = tl.where(is_before, candidate, ancestor), tl.where(is_before, end, first_offspring)
    return ancestor, lane > first_offspring
