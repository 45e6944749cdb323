"""A photograph's way from NumPy, through LRN and pooling as a Paddle tensor, to a Caffe2 blob."""

import io
import re
import timeit
import warnings
from contextlib import redirect_stderr

import numpy as np
import skimage.data

import adapter
from adapter import ops

warnings.filterwarnings("ignore", "No ccache found")  # Paddle says so as it loads
import paddle  # noqa: E402
import paddle.nn.functional as F  # noqa: E402


def milliseconds(function):
    return min(timeit.repeat(function, number=1, repeat=20)) * 1e3


def implementations(function):
    """What the verbose log says ran."""
    with adapter.config(verbose=True), redirect_stderr(io.StringIO()) as log:
        function()
    return " + ".join(re.findall(r"(\S+);.*;", log.getvalue())) or "no copy"


def step(name, ours, paddles):
    """Run one step both ways, check that they agree, and print the times."""
    result = ours()
    np.testing.assert_allclose(np.asarray(result), np.asarray(paddles()), rtol=1e-5, atol=1e-6)
    print(f"{name:<34}{implementations(ours):<18}{milliseconds(ours):>8.3f} ms{milliseconds(paddles):>8.3f} ms")
    return result


def main():
    paddle.set_device("cpu")
    photograph = skimage.data.astronaut()[None]
    print(f"A photograph of Eileen Collins: {photograph.dtype} {photograph.shape}, NHWC\n")
    print(f"{'step':<34}{'implementation':<18}{'adapter':>11}{'Paddle':>11}")
    image = step(
        "u8 NHWC to a Paddle f32 NCHW",
        lambda: adapter.convert(photograph, "NHWC", "NCHW", dtype="f32", scale=1 / 255, to="paddle"),
        lambda: paddle.to_tensor(photograph).transpose([0, 3, 1, 2]).astype("float32").contiguous() / 255,
    )
    normalised = step(
        "LRN across 3 channels",
        lambda: ops.lrn(image, 3, alpha=1.0),
        lambda: F.local_response_norm(image, 3, alpha=1.0),
    )
    pooled = step(
        "max pooling 3x3, stride 2",
        lambda: ops.max_pool(normalised, 3, 2),
        lambda: F.max_pool2d(normalised, 3, 2),
    )
    blob = step(
        "Paddle NCHW to a Caffe2 NHWC blob",
        lambda: adapter.as_tensor(pooled).to("caffe2", "NHWC"),
        lambda: pooled.transpose([0, 2, 3, 1]).contiguous().numpy(),
    )
    print(f"\nThe blob is {blob.dtype} {blob.shape}, order {blob.order}. Every step agrees with Paddle.")
    print("Times are the best of 20, with each library's default number of threads.")


if __name__ == "__main__":
    main()
