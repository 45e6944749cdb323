"""Products of one block of rows, such as a classifier at batch 1, which read several panels of weights at once."""

import pytest
from harness import cases, check, desc
from test_convolution import convolution

from adapter import Deconvolution, InnerProduct, Quant, post

FORWARD = {"directions": ["forward_inference"]}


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
