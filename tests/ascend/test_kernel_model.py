"""The AscendC kernel on the host model. Every run also checks that x is read once and out is written once."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ascend.kernel_model import DTYPES, KernelBuilder, ModelError
from ascend.native import CHIPS, KIB, MIB, Chip, shapes

A2 = CHIPS["910B2"]
# Few cores and a small UB, so that small shapes take many tiles.
SMALL_CHIP = Chip(3, 64 * KIB)
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return KernelBuilder(tmp_path_factory.mktemp("host_model"))


@pytest.fixture(scope="module")
def kernel(builder):
    return builder.build()


def randn(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def check_values(kernel, shape, dtype, h=None, chip=SMALL_CHIP, x_offset=0):
    """The result has the very bits of float32 sums in stream order, rounded once."""
    x = randn(*shape, dtype=dtype)
    h = randn(shape[1], shape[1], dtype=torch.float32) if h is None else h
    out, _ = kernel.mix(x, h, chip, x_offset)
    expected = sum(h[r, :, None].float() * x[:, r, None].float() for r in range(len(h))).to(dtype)
    assert torch.equal(out, expected), "wrong values"


def check_balance(kernel, shape, dtype, chip):
    counts = kernel.count(shape, dtype, chip)
    assert counts.traffic <= 1.01, "too much traffic"
    assert counts.imbalance(chip) <= 1.1, "unbalanced cores"


def check_overlap(counts):
    assert counts.stall <= 1.1, "the pipes do not overlap"


@pytest.mark.parametrize("dtype", DTYPES)
def test_contracts_the_first_index(kernel, dtype):
    x = torch.tensor([1, 2, 3, 4], dtype=dtype).view(1, 4, 1).repeat(2, 1, 40)
    out, _ = kernel.mix(x, torch.eye(4).roll(1, dims=1))
    assert torch.equal(out, torch.tensor([4, 1, 2, 3], dtype=dtype).view(1, 4, 1).expand_as(x))


@pytest.mark.parametrize("h_dtype", [torch.float16, torch.float32])
def test_sums_in_float32(kernel, h_dtype):
    x = torch.tensor([60000, 60000, -60000, -59008], dtype=torch.float16).view(1, 4, 1)
    out, _ = kernel.mix(x, torch.ones(4, 4, dtype=h_dtype))
    assert out.flatten().tolist() == [992] * 4


def test_one_item_keeps_every_core_busy_and_reads_x_once(kernel):
    x = torch.arange(1, 5, dtype=torch.bfloat16).view(1, 4, 1).repeat(1, 1, 4096 * 4096)
    out, counts = kernel.mix(x, torch.eye(4).roll(1, dims=1), A2)
    assert torch.equal(out, x.roll(1, dims=1))
    assert len(counts.loaded_bytes) == A2.vector_cores
    assert counts.imbalance(A2) <= 1.001
    assert counts.loaded_bytes.sum() == counts.stored_bytes.sum() == x.nbytes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("streams", range(1, 17))
def test_every_stream_count(kernel, streams, dtype):
    for items, length in [(2, 30011 // streams), (401, 37), (3001, 3)]:
        check_values(kernel, (items, streams, length), dtype)


@settings(seeded, max_examples=200)
@given(
    shape=shapes(1, 2**19),
    dtype=st.sampled_from(DTYPES),
    chip=st.sampled_from([SMALL_CHIP, Chip(1, A2.ub_bytes), Chip(2, 248 * KIB), *CHIPS.values()]),
    x_offset=st.integers(0, 17),
)
def test_any_shape_at_any_address(kernel, shape, dtype, chip, x_offset):
    check_values(kernel, shape, dtype, chip=chip, x_offset=x_offset)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("strides", [(5, 1), (1, 5), (0, 1), (1, 0), (0, 0), (3, 101)])
def test_matrix_at_any_strides_in_either_dtype(kernel, strides, dtype):
    for h_dtype in {torch.float32, dtype}:
        check_values(kernel, (2, 5, 33), dtype, h=randn(512, dtype=h_dtype).as_strided((5, 5), strides, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [3, 37, 5000])
def test_nan_and_infinity_stay_in_their_column(kernel, length, dtype):
    x = torch.ones(9, 2, length, dtype=dtype)
    x[3, 0, 0], x[5, 1, -1] = torch.nan, torch.inf
    out, _ = kernel.mix(x, torch.ones(2, 2))
    torch.testing.assert_close(out, x.sum(1, keepdim=True).expand_as(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((1, 2, 2**30 + 2**14 + 1), torch.float32, id="over 4 GiB between streams"),
        pytest.param((17, 4, 2**26 + 1), torch.bfloat16, id="over 2^32 elements"),
        pytest.param((2**23 + 1, 4, 64), torch.float16, id="over 2^31 elements in short streams"),
    ],
)
def test_offsets_have_64_bits(kernel, shape, dtype):
    check_balance(kernel, shape, dtype, A2)


@settings(seeded, max_examples=200)
@given(shape=shapes(8_000_000, 2**24), dtype=st.sampled_from(DTYPES), chip=st.sampled_from(list(CHIPS.values())))
@example(shape=(1, 16, 250_001), dtype=torch.float32, chip=CHIPS["950-72"])
@example(shape=(73, 16, 3425), dtype=torch.float32, chip=CHIPS["950-72"])
@example(shape=(1946, 16, 257), dtype=torch.bfloat16, chip=CHIPS["950-72"])
@example(shape=(500_001, 16, 1), dtype=torch.bfloat16, chip=CHIPS["950-72"])
def test_traffic_and_balance_over_16_mb(kernel, shape, dtype, chip):
    check_balance(kernel, shape, dtype, chip)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("streams", [1, 2, 4, 8, 16])
def test_large_copies_overlap_the_arithmetic(kernel, streams, dtype):
    for length in [16, 64, 256, 4 * 7168, 1001 * 1023]:
        counts = kernel.count((-(-32 * MIB // (streams * length)), streams, length), dtype)
        assert counts.copy_bytes >= 16 * KIB
        check_overlap(counts)


@pytest.mark.parametrize("streams", [2, 4, 16])
def test_items_near_the_size_of_a_tile_fill_half_of_it(kernel, streams):
    """Two items of 14 KiB overflow a 16-bit tile, and so does one of 28 KiB: these shapes have the smallest copies."""
    for item_kib in [*range(12, 17), *range(26, 33)]:
        shape = (16 * KIB // item_kib, streams, item_kib * KIB // (2 * streams))
        assert kernel.count(shape, torch.bfloat16).copy_bytes >= 12 * KIB


@pytest.mark.parametrize("length", [64, 4096, 4096 * 4096])
def test_four_streams_are_bound_by_memory(kernel, length):
    counts = kernel.count((4096 * 4096 // length, 4, length), torch.bfloat16)
    assert (counts.vector_cycles < counts.copy_cycles).all()


def long_streams(kernel):
    check_values(kernel, (2, 4, 9001), torch.bfloat16)


def short_streams(kernel):
    check_values(kernel, (401, 4, 37), torch.bfloat16)


def huge_streams(kernel):
    kernel.count((1, 2, 2**30 + 2**14 + 1), torch.float32)


def huge_x(kernel):
    kernel.count((1, 1, 2**31 + 2**14), torch.float32)


def huge_ub(kernel):
    kernel.count((2**20, 4, 3), torch.float32, Chip(1, 4 * MIB))
    kernel.count((1, 2, 2**20), torch.float32, Chip(1, 4 * MIB))


def one_item(kernel):
    check_balance(kernel, (1, 4, 4096 * 4096), torch.bfloat16, A2)
    check_overlap(kernel.count((1, 4, 4096 * 4096), torch.bfloat16))


MIXER, TILING, WALK = "stream_mixer.h", "tiling.h", "tile_walk.h"
BARRIER = "AscendC::PipeBarrier<PIPE_V>();"
# name: (file, right text, wrong text, the check that catches it, what that says)
FAULTS = {
    "transposed matrix": (MIXER, "h_[r][t] = ", "h_[t][r] = ", long_streams, "wrong values"),
    "UB overflow": (TILING, "kReservedUbBytes = 8", "kReservedUbBytes = 0", short_streams, "UB overflow"),
    "short buffer": (MIXER, "sums_, tiling.sums_bytes", "sums_, 64", long_streams, "past the end of its buffer"),
    "unaligned operand": (MIXER, "x[r * Pitch(tile)]", "x[r * tile.columns]", short_streams, "not aligned to 32"),
    "Muls in bfloat16": (
        MIXER,
        "Muls(sums[t * lanes], stream, h_[r][t]",
        "Muls(out, x, T()",
        long_streams,
        "this dtype",
    ),
    "wrong rounding mode": (MIXER, "CAST_RINT", "CAST_NONE", long_streams, "narrows with CAST_RINT"),
    "too many blocks": (TILING, "kMaxCopyBlocks = 4095", "kMaxCopyBlocks = 8192", huge_ub, "1 to 4095 blocks"),
    "too many repeats": (TILING, "255 * 64", "256 * 64", huge_ub, "1 to 255 repeats"),
    "truncated gap": (MIXER, "gap_bytes > kMaxGapBytes", "false", huge_streams, "read twice"),
    "32-bit offset": (MIXER, "    int64_t offset;", "    int32_t offset;", huge_x, "outside x and h"),
    "tail rounded up": (MIXER, "= tile.columns * sizeof(T)", "= Pitch(tile) * sizeof(T)", long_streams, "twice"),
    "tail dropped": (WALK, "left == 0", "left <= line_ * 9", long_streams, "never read"),
    "no FreeTensor": (MIXER, "loaded_.FreeTensor(x);", "", long_streams, "no free buffer"),
    "early FreeTensor": (MIXER, "Mix(out, x,", "loaded_.FreeTensor(x); Mix(out, x,", long_streams, "after FreeTensor"),
    "early EnQue": (MIXER, "Mix(out, x,", "mixed_.EnQue(out); Mix(out, x,", long_streams, "between EnQue and DeQue"),
    "no EnQue": (MIXER, "loaded_.EnQue(x);", "", long_streams, "empty queue"),
    "sums not started": (MIXER, "if (r == 0)", "if (false)", long_streams, "read before it is written"),
    "no barrier after sums": (MIXER, f"{BARRIER} // sums are ready", "", long_streams, "missing barrier"),
    "no barrier after widening": (
        MIXER,
        f"{BARRIER}\n      return wide;",
        "return wide;",
        long_streams,
        "missing barrier",
    ),
    "single buffer": (MIXER, "mixed_, kQueueBuffers", "mixed_, 1", one_item, "do not overlap"),
    "a core per stream": (TILING, "1, device.vector_cores)", "1, shape.streams)", one_item, "unbalanced cores"),
    "stack overrun": (MIXER, "h_[kMaxStreams][kMaxStreams]", "h_[3][3]", long_streams, "runtime error|Sanitizer"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_caught(builder, kernel, name):
    *fault, check, message = FAULTS[name]
    check(kernel)
    with pytest.raises((ModelError, AssertionError), match=message):
        check(builder.build(fault))
