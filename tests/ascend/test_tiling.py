"""Properties of the tiling alone, built as plain C++ and checked from the tiles that it lists."""

import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from ascend.native import CHIPS, HOST_MODEL, KIB, ROOT, SANITIZERS, Chip, gxx, plant, shapes

chips = st.sampled_from(list(CHIPS.values())) | st.builds(Chip, st.integers(1, 128), st.integers(64 * KIB, 1024 * KIB))
element_sizes = st.sampled_from([2, 4])
seeded = settings(derandomize=True, database=None, deadline=None, report_multiple_bugs=False)


def compile_printer(sources, directory):
    gxx(*SANITIZERS, "-I", sources, HOST_MODEL / "print_tiles.cpp", "-o", directory / "print_tiles")
    return directory / "print_tiles"


@pytest.fixture(scope="module")
def printer(tmp_path_factory):
    return compile_printer(ROOT / "op_kernel", tmp_path_factory.mktemp("tiling"))


def check_tiling(printer, shape, element_bytes, chip):
    arguments = map(str, [*chip, element_bytes, *shape])
    table = np.frombuffer(subprocess.check_output([printer, *arguments], timeout=60), np.int64).reshape(-1, 5)
    all_items, length, cores, queue_bytes, scratch_bytes = table[0]
    core, item, items, column, columns = table[1:].T
    streams = shape[1]

    # Each tile is a run of consecutive columns, so they cover every element once if each starts where the last ends.
    assert (all_items, length) == ((1, shape[0] * shape[2]) if streams == 1 else (shape[0], shape[2]))
    assert ((items > 0) & (columns > 0) & (column >= 0) & (column + columns <= length)).all(), "a tile leaves its item"
    assert ((items == 1) | (columns == length)).all(), "a packed tile holds part of an item"
    start = item * length + column
    assert np.array_equal([*start, all_items * length], [0, *(start + items * columns)]), "not covered exactly once"

    row_bytes = -(-columns * element_bytes // 32) * 32
    assert 4 * queue_bytes + scratch_bytes <= chip.ub_bytes - 8 * KIB, "the buffers overflow UB"
    assert (items * streams * row_bytes <= queue_bytes).all(), "a tile overflows its buffer"
    assert (column * element_bytes % 512 == 0).all(), "a tile starts inside a 512-byte line"

    x_bytes = all_items * streams * length * element_bytes
    assert np.array_equal(np.unique(core), np.arange(cores)), "a launched core is idle"
    assert cores == min(max(x_bytes // (16 * KIB), 1), chip.vector_cores), "too few cores"
    # No core is more than a line of each stream over the mean: under 4% of 16 MB on 72 cores.
    share = np.bincount(core, items * columns) * streams * element_bytes
    assert share.max() <= x_bytes / cores + streams * 512, "unbalanced cores"


def check_random_tilings(printer, **options):
    @settings(seeded, **options)
    @given(shapes(1, 2**26), element_sizes, chips)
    def check(shape, element_bytes, chip):
        check_tiling(printer, shape, element_bytes, chip)

    check()


def test_any_shape_is_covered_once_within_ub(printer):
    check_random_tilings(printer, max_examples=400)


@settings(seeded, max_examples=12)
@given(shape=shapes(2**31, 2**32), element_bytes=element_sizes, chip=st.sampled_from(list(CHIPS.values())))
@example(shape=(1, 1, 2**32 + 1), element_bytes=2, chip=CHIPS["910B2"])
@example(shape=(2**32 + 1, 1, 1), element_bytes=4, chip=CHIPS["910B4"])
@example(shape=(1, 2, 2**32 + 1), element_bytes=2, chip=CHIPS["950-72"])
def test_shapes_past_2_to_the_31(printer, shape, element_bytes, chip):
    check_tiling(printer, shape, element_bytes, chip)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("tile_walk.h", "length_ * core / tiling.cores", "length_ / tiling.cores * core", "not covered exactly once"),
        ("tile_walk.h", "Min(left / length_, tile_items_)", "left / length_", "overflows its buffer"),
        ("tile_walk.h", "even % length_ % line_", "even % length_", "idle|unbalanced"),
        ("tiling.h", "return 2 * kQueueBuffers", "return kQueueBuffers", "overflow UB"),
    ],
    ids=["remainder dropped", "tile too large", "split by whole items", "double buffers not counted"],
)
def test_planted_fault_is_caught(tmp_path, name, right, wrong, message):
    sources = shutil.copytree(ROOT / "op_kernel", tmp_path / "op_kernel")
    plant(sources / name, right, wrong)
    printer = compile_printer(sources, tmp_path)
    with pytest.raises(AssertionError, match=message):
        check_random_tilings(printer, max_examples=400, phases=[Phase.generate])
