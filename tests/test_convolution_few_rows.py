"""Products of one block of rows, such as a classifier at batch 1, which read several panels of weights at once."""

import pytest
from harness import cases, check, desc
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import check_all, convolution

import adapter
from adapter import Deconvolution, InnerProduct, Quant, post

FORWARD = {"directions": ["forward_inference"]}
EMULATED = [(3, "f32"), (5, "f16")]


def inner_product(rows, inputs, outputs, dtype, zero_point=0):
    src, weights = desc((rows, inputs), "u8" if "8" in dtype else dtype), desc((outputs, inputs), f"{dtype}:any")
    if "8" not in dtype:
        return InnerProduct(src, weights, desc((outputs,), "f32"))
    return InnerProduct(src, weights, quant={"src": Quant(1, 9), "weights": Quant(1, zero_point)}, dtype="s32")


@pytest.mark.parametrize(
    ("rows", "dtype", "zero_point"),
    [
        *cases(range(1, 8), ["f32", "bf16", "f16", "s8"], [0], emulated=lambda rows, *_: rows == 1),
        *cases(range(1, 8), ["s8", "u8"], [100], emulated=lambda rows, dtype, _: (rows, dtype) == (6, "u8")),
    ],
)
def test_every_count_of_rows_and_type_of_weights(rows, dtype, zero_point):
    check(inner_product(rows, 67, 131, dtype, zero_point), **FORWARD)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s8"])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 17), (3, 1000), (1601, 65), (1000, 281)])
@pytest.mark.parametrize("rows", [1, 2])  # AVX-512 streams wide weights for one row only
def test_panels_and_chunks_end_anywhere(rows, inputs, outputs, dtype):
    check(
        inner_product(rows, inputs, outputs, dtype),
        directions=["forward_inference", "backward_data"][: 1 + (dtype != "s8")],
    )


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_windows_and_post_ops(dtype):
    post_ops = [post.Sum(desc((1, 70, 1, 2), f"{dtype}:nhwc"), 0.5), post.Eltwise("relu")]
    options = {"spec": f"{dtype}:nhwc", "algorithm": "direct"}
    check(convolution((1, 150, 1, 2), 70, 3, padding=1, post_ops=post_ops, **options), **FORWARD)
    check(convolution((2, 9, 5, 5), 70, 5, **options), **FORWARD)
    check(Deconvolution(desc((1, 9, 1, 1), dtype), desc((9, 70, 4, 4), f"{dtype}:any"), stride=3), **FORWARD)


def plain_matrix(rows, inputs, outputs, dtype, tag, **options):
    weights = desc((outputs, inputs), f"{dtype}:{tag}")
    return InnerProduct(desc((rows, inputs), dtype), weights, desc((outputs,), "f32"), **options)


@pytest.mark.parametrize(
    ("rows", "dtype", "tag"),
    cases([1, 2, 3, 4, 5, 8, 20], ["f32", "bf16", "f16"], ["oi", "io"], emulated=lambda *each: each[:2] in EMULATED),
)
def test_plain_weights_are_read_where_they_lie(rows, dtype, tag):
    problem = plain_matrix(rows, 70, 83, dtype, tag)
    step = adapter.primitive(problem, engine="cpu")
    assert step.impl.startswith("unpacked") or (rows, dtype, tag) == (20, "bf16", "io")
    check_all(problem)


@given(st.data())
def test_plain_weights_of_any_size(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    rows, dtype = pick(1, 1, 2, 3, 4, 7, 24, 49), pick("f32", "f32", "bf16", "f16")
    inputs, outputs = (pick(2, 3, 16, 17, 64, 98, 130, 259, 1001) for _ in "io")
    post_ops = pick([], [], [post.Eltwise("relu")], [post.Sum(), post.Eltwise("gelu")])
    if pick(0, 0, 0, 1):
        sides = (
            desc((rows, inputs, 1, 2), f"{dtype}:nhwc"),
            desc((inputs, outputs, 1, 1), f"f32:{pick('oihw', 'hwio')}"),
        )
        problem = Deconvolution(*sides, desc((outputs,)), post_ops=post_ops)
    elif pick(0, 1):
        problem = plain_matrix(rows, inputs, outputs, dtype, pick("oi", "io"), post_ops=post_ops)
    else:
        shape, spec = pick((rows, inputs, 1, 1), (1, inputs, rows, 1)), f"{dtype}:{pick('nchw', 'nhwc', 'nChw8c')}"
        weights = f"{pick(dtype, 'f32')}:{pick('oihw', 'hwio')}"
        problem = convolution(shape, outputs, 1, spec, weights=weights, post_ops=post_ops)
    check_all(problem, seed=pick(0, 3), floor=1)


@pytest.mark.parametrize("tag", ["oi", "io"])
@pytest.mark.parametrize("types", ["bf16 bf16 bf16", "bf16 f32 bf16", "bf16 bf16 f32", "f16 f16 f16", "f32 bf16 f16"])
@pytest.mark.parametrize("rows", [1, 2, 7, 131])
def test_the_gradient_of_a_plain_matrix_is_written_where_it_lies(rows, types, tag):
    src, weights, dst = types.split()
    problem = InnerProduct(desc((rows, 150), src), desc((131, 150), f"{weights}:{tag}"), desc((131,)), dtype=dst)
    step = adapter.primitive(problem, "backward_weights", "cpu")
    assert step.impl.startswith("unpacked") and step._wanted["diff_weights"] == problem.weights
    check(problem, directions=["backward_weights"])


def test_many_rows_are_not_copied_for_the_gradient():
    step = adapter.primitive(plain_matrix(1000, 64, 64, "f32", "oi"), "backward_weights", "cpu")
    assert step.impl.startswith("direct")
