"""A large call finds by trial how to write its result, and every way that it tries gives the same bits."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from harness import activation_tags, assert_close, desc, implementations, random_values, run
from hypothesis import given
from test_pooling import LARGER, problems
from test_reorder import simple_reorders

import adapter
from adapter import LRN, Eltwise, Pooling, Reorder, Shuffle, Softmax
from adapter.core import registry
from adapter.engines.cpu import contest, tiling


def assert_same_bits(problem, cache=1, directions=None):
    """Returns the most plans that a kernel had. With trials of one call, one call more tries them all."""
    rng, known, most = np.random.default_rng(0), {}, 1
    registry._forget()
    with (
        mock.patch.multiple(tiling, _last_cache_bytes=lambda: cache, _MOST_CACHES=1 << 40, has=lambda feature: False),
        mock.patch.object(contest, "TRIAL", 1),
        mock.patch("adapter.engines.cpu.library.Contest", wraps=contest.Contest) as contests,
    ):
        for direction in directions or problem.directions:
            inputs, outputs = problem.arguments(adapter.Direction(direction))
            known |= {name: random_values(each, rng) for name, each in inputs.items() if name not in known}
            expected = run(problem, direction, "ref", known)
            contests.reset_mock()
            kernels = [impl for impl in implementations(problem, direction) if not impl.endswith("cuda")]
            most = max([most, *(call.args[1] for call in contests.call_args_list)])
            for impl in kernels:
                first, *others = (run(problem, direction, impl, known) for _ in range(most + 1))
                for name, result in first.items():
                    assert_close(result.reshape(expected[name].shape), expected[name], outputs[name].dtype)
                    assert all(each[name].tobytes() == result.tobytes() for each in others), f"{impl}: {problem}"
            known |= expected
    registry._forget()
    return most


@simple_reorders
def test_a_simple_reorder_also_tries_streaming_half(channels, source, target):
    shape = (20, channels, 300_007 // channels // 8)
    assert assert_same_bits(Reorder(desc(shape, source), desc(shape, target))) == 3


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((1, 300, 401), "f32:nwc", "f32:ncw"),
        ((2, 300, 401), "u8:nwc", "f32:ncw"),
        ((1, 1203, 200), "f32:nCw8c", "f32:nwc"),
        ((1, 2048, 49), "f32:nwc", "f32:nCw8c"),
        ((200, 160, 9), "f32:wio", "f32:oiw"),
    ],
)
def test_a_cached_reorder_tries_its_tiles_in_both_orders(shape, source, target):
    plans = 2 if "8c" in source + target else 4  # a transpose also tries each with its blocks staggered
    assert assert_same_bits(Reorder(desc(shape, source), desc(shape, target)), cache=1 << 30) == plans


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((1, 83, 499), "f32:ncw", "f32:nwc"),
        ((3, 33, 17, 31), "bf16:nhwc", "f32:nchw"),
        ((1, 1024, 49), "f32:ncw", "f32:nwc"),
        ((65, 97, 3, 3), "f32:oihw", "f32:hwio"),
        ((9, 11, 19, 23), "f32:nchw", "f32:chwn"),
    ],
)
def test_staggered_blocks_cover_ragged_edges(shape, source, target):
    assert assert_same_bits(Reorder(desc(shape, source), desc(shape, target)), cache=1 << 30) >= 2


@pytest.mark.parametrize("tag", activation_tags(4)[:4])
def test_other_primitives(tag):
    src = desc((2, 48, 23, 40), f"f32:{tag}")
    for problem in (LRN(src, 5), Eltwise(src, "tanh"), Softmax(src, 1), Pooling(src, "max", 5, 2)):
        assert assert_same_bits(problem) >= 2
    assert_same_bits(Shuffle(src, 3))


@pytest.mark.parametrize("size", [2, 3, 5, 9])
def test_a_cached_lrn_gradient_tries_short_pieces_of_its_planes(size):
    assert assert_same_bits(LRN(desc((2, 11, 61, 73), "f32:nchw"), size), cache=1 << 30) == 2


@pytest.mark.parametrize(("index", "case"), list(enumerate(LARGER)))
def test_pooling_in_many_tiles(index, case):
    shape, options = case
    src = desc(shape, f"f32:{activation_tags(len(shape))[index % 3]}")
    assert_same_bits(Pooling(src, "avg_exclude_padding", **options))


@given(problems())
def test_random_pooling(problem):
    assert_same_bits(problem)


def test_the_fastest_plan_is_kept_until_another_overtakes_it():
    clock, costs, called = [0], {"a": 3, "b": 2, "c": 4}, []

    def kernel(plan, pointers, status):
        is_cold = plan not in called[-1:]
        clock[0] += costs[plan] + 10 * is_cold * (plan == "b")
        called.append(plan)
        return status

    trials, rest = [each for each in "abc" for _ in range(contest.TRIAL)], contest.TRIAL * (contest.PERIOD - 3)
    choose = contest.Contest(kernel, 3)
    with mock.patch.object(contest, "perf_counter", lambda: clock[0]):
        for _ in range(contest.TRIAL):
            choose("abc", None, 0)
        assert set(called) == {"a"}
        for winner in "ba":
            called.clear()
            assert {choose("abc", None, 7) for _ in range(len(trials) + rest)} == {7}
            assert called == trials + [winner] * rest
            costs["b"] = 5


def test_only_a_size_near_the_cache_is_in_doubt():
    with mock.patch.multiple(tiling, _last_cache_bytes=lambda: 100, has=lambda feature: False):
        choices = [tiling.stream_choices(size) for size in (100, 101, 800, 801)]
    assert choices == [[False], [True, False], [True, False], [True]]


def test_threads_share_a_contest():
    choose, interval = contest.Contest(lambda plan, pointers, threads: 0, 3), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with mock.patch.object(contest, "PERIOD", 3), ThreadPoolExecutor(8) as pool:  # nothing but trials
            statuses = set(pool.map(lambda _: sum(choose("abc", None, 1) for _ in range(30_000)), range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert statuses == {0}
