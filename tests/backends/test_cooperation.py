"""Threads that work together give the same results on every device: in a warp, in a group, across a grid."""

import time

import numpy as np
import pytest
from backend_rig import address, geometry, pointers

GROUPS = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    #include <cooperative_groups/scan.h>
    namespace cg = cooperative_groups;
"""
t = np.arange(64)
lane, warp_start = t % 32, t // 32 * 32


def check_each_thread(rig, expected, preamble="", setup=""):
    """Evaluates each expression in every thread `t` of a block of two warps."""
    lines = "\n".join(f"out[{row} * 64 + t] = {expression};" for row, expression in enumerate(expected))
    body = f"const int t = threadIdx.y * 16 + threadIdx.x; {setup} {lines}"
    results = np.zeros((len(expected), 64), np.int64)
    rig.run(f"{preamble}\n__global__ void k(long long* out) {{ {body} }}", results, block=(16, 4, 1))
    for (expression, wanted), actual in zip(expected.items(), results, strict=True):
        np.testing.assert_array_equal(actual, wanted, expression)


def test_shuffles_and_votes(rig):
    expected = {
        "__shfl_sync(~0u, t, 3)": warp_start + 3,
        "__shfl_sync(~0u, t * 0.5, t + 1, 8) * 2": t // 8 * 8 + (t + 1) % 8,
        "__shfl_up_sync(~0u, float(t), 2, 16)": np.where(t % 16 >= 2, t - 2, t),
        "__shfl_down_sync(~0u, (long long)t << 40, 5)": np.where(lane < 27, t + 5, t) << 40,
        "__shfl_xor_sync(~0u, t, 5)": t ^ 5,
        "__shfl_xor_sync(~0u, t, 8, 8)": t & ~8,
        "t & 1 ? __shfl_sync(0xaaaaaaaa, t, 1) : __shfl_sync(0x55555555, -t, 2)": np.where(
            t & 1, warp_start + 1, -warp_start - 2
        ),
        "__ballot_sync(~0u, t % 4 == 0 && t < 40)": np.where(t < 32, 0x11111111, 0x11),
        "!!__any_sync(~0u, t == 40) + 2 * !!__all_sync(~0u, t != 40)": np.where(t < 32, 2, 1),
        "__match_any_sync(~0u, t / 4)": 15 << (lane // 4 * 4),
        "__reduce_add_sync(~0u, t) + __reduce_min_sync(~0u, -t)": 496 + 32 * warp_start - (warp_start + 31),
    }
    check_each_thread(rig, expected)


def test_a_last_warp_may_be_partial(rig):
    source = """
        __global__ void k(unsigned* x) {
            __shared__ unsigned tile[40];
            const unsigned lanes = threadIdx.x < 32 ? ~0u : 0xff;
            tile[threadIdx.x] = threadIdx.x;
            __syncwarp(lanes);
            x[threadIdx.x] = __popc(__ballot_sync(lanes, true)) * 100 + tile[threadIdx.x ^ 1];
        }"""
    x = np.zeros(40, np.uint32)
    rig.run(source, x, block=40)
    np.testing.assert_array_equal(x, np.where(t[:40] < 32, 3200, 800) + (t[:40] ^ 1))


def test_blocks_and_tiles(rig):
    preamble = (
        f"{GROUPS}\n__device__ int place(cg::thread_group g) {{ g.sync(); return g.size() * 100 + g.thread_rank(); }}"
    )
    setup = """
        cg::thread_block block = cg::this_thread_block();
        cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
        auto tile = cg::tiled_partition<8>(warp);
        cg::sync(block);"""
    expected = {
        "place(block)": 6400 + t,
        "cg::this_grid().thread_index().y * cg::this_grid().dim_threads().x + cg::group_size(tile)": t // 16 * 16 + 8,
        "place(tile)": 800 + t % 8,
        "place(cg::tiled_partition(block, 4))": 400 + t % 4,
        "warp.meta_group_size() * 100 + warp.meta_group_rank() * 10 + tile.meta_group_rank()": 200
        + t // 32 * 10
        + lane // 8,
        "tile.shfl(t, 1)": t // 8 * 8 + 1,
        "tile.shfl_down(t, 3)": np.where(t % 8 < 5, t + 3, t),
        "tile.shfl_up(make_double4(0, 0, 0, t), 1).w": np.where(t % 8, t - 1, t),
        "tile.ballot(t % 2)": 0xAA,
        "cg::reduce(warp, t, cg::plus<int>())": 496 + 32 * warp_start,
        "cg::reduce(tile, t, cg::greater<int>())": t | 7,
        "cg::exclusive_scan(tile, 2)": t % 8 * 2,
        "cg::inclusive_scan(cg::labeled_partition(warp, t % 3), 1)": lane // 3 + 1,
    }
    check_each_thread(rig, expected, preamble, setup)


def test_coalesced_threads_can_share_one_atomic(rig):
    source = f"""{GROUPS}
        __global__ void k(int* count, int* kept) {{
            if (threadIdx.x % 3) return;
            const cg::coalesced_group active = cg::coalesced_threads();
            const int first = active.thread_rank() == 0 ? atomicAdd(count, active.size()) : 0;
            kept[active.shfl(first, 0) + active.thread_rank()] = threadIdx.x;
        }}"""
    count, kept = np.zeros(1, np.int32), np.zeros(34, np.int32)
    rig.run(source, count, kept, block=100)
    assert (count[0], sorted(kept)) == (34, list(range(0, 100, 3)))


@pytest.mark.parametrize(("blocks", "threads"), [(64, 256), (16, 1024), (1, 32)])
def test_a_cooperative_grid_synchronises(rig, blocks, threads):
    source = f"""{GROUPS}
        __global__ void rotate(int* x, int turns) {{
            __shared__ int own_block;
            cg::grid_group grid = cg::this_grid();
            if (threadIdx.x == 0) own_block = blockIdx.x;
            while (turns--) {{
                const int taken = x[(grid.thread_rank() + 300) % grid.size()];
                grid.sync();
                x[grid.thread_rank()] = own_block == blockIdx.x ? taken : -1;
                cg::sync(grid);
            }}
        }}"""
    assert rig.load(source).resident_blocks(threads, 0) >= blocks
    x = np.arange(blocks * threads, dtype=np.int32)
    rig.run(source, x, 3, grid=blocks, block=threads, cooperative=True)
    np.testing.assert_array_equal(x, np.roll(np.arange(x.size), -900))


def test_a_sleeping_thread_lets_later_threads_and_blocks_run(rig):
    source = """
        __global__ void countdown(volatile int* turn) {
            if (threadIdx.x % 32) return;
            const int own = blockIdx.x * 2 + threadIdx.x / 32;
            for (const long long start = clock64(); *turn != own; __nanosleep(1000))
                if (clock64() - start > 10000000000) return;
            *turn = own - 1;
        }"""
    turn = np.int32([15])
    rig.run(source, turn, grid=8, block=64, cooperative=True)
    assert turn[0] == -1


def test_a_persistent_grid_answers_the_host(rig):
    serve = rig.load(f"""{GROUPS}
        __global__ void serve(const volatile int* asked, volatile int* answer, int* total) {{
            const cg::grid_group grid = cg::this_grid();
            const long long start = clock64();
            for (int turn = 1; turn <= 5; ++turn) {{
                if (grid.thread_rank() == 0)
                    while (*asked < turn && clock64() - start < 10000000000) {{}}
                grid.sync();
                atomicAdd(total, turn);
                grid.sync();
                if (grid.thread_rank() == 0) *answer = atomicExch(total, 0), __threadfence_system();
            }}
        }}""")
    asked, answer, total = rig.pinned([0], np.int32), rig.pinned([0], np.int32), rig.allocate(4)
    rig.queue.zero(total, 4)
    rig.queue.launch(serve, geometry(8, 64, cooperative=True), pointers(address(asked), address(answer), total))
    deadline = time.monotonic() + 10
    for turn in range(1, 6):
        assert answer[0] == (turn - 1) * 512
        asked[0] = turn
        while answer[0] != turn * 512:
            assert time.monotonic() < deadline
    rig.queue.synchronize()
