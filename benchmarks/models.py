"""Whole models, against Paddle."""

import copy
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from timing import Call, Case

import adapter

THREADS = len(os.sched_getaffinity(0))


def _paddle_inference(model: Any, x: np.ndarray) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(copy.deepcopy(model), f"{folder}/net", input_spec=[paddle.static.InputSpec(x.shape)])
        config = paddle.inference.Config(f"{folder}/net.json", f"{folder}/net.pdiparams")
        config.disable_glog_info()
        config.enable_onednn()
        config.set_cpu_math_library_num_threads(THREADS)
        predictor = paddle.inference.create_predictor(config)

    def run() -> Any:
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return run


def inference() -> Iterator[Case]:
    """One 224 x 224 image, against Paddle Inference with oneDNN."""
    x = paddle.randn([1, 3, 224, 224])
    for name in ("resnet18", "resnet50", "mobilenet_v2"):
        model = getattr(paddle.vision.models, name)()
        model.eval()
        fast, theirs = adapter.paddle.accelerate(model), _paddle_inference(model, x.numpy())
        np.testing.assert_allclose(fast(x).numpy(), theirs(), rtol=0, atol=1e-3 * np.abs(theirs()).max())
        yield name, lambda fast=fast: fast(x).numpy(), {"Paddle Inference": {"": theirs}}


def training() -> Iterator[Case]:
    """Forward, backward and a momentum update. Paddle gets one thread or all, whichever is faster."""

    def stepper(model: Any, threads: int) -> Call:
        optimizer = paddle.optimizer.Momentum(1e-3, parameters=model.parameters())

        def step() -> None:
            paddle.base.core.set_num_threads(threads)
            paddle.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.clear_grad()

        return step

    warnings.filterwarnings("ignore", "When training")
    model, images, labels = paddle.vision.models.resnet18(), paddle.randn([8, 3, 224, 224]), paddle.arange(8)
    counts = {1, THREADS}
    rivals = {f"{threads} threads": stepper(copy.deepcopy(model), threads) for threads in counts}
    yield "ResNet-18 step, batch 8", stepper(adapter.paddle.nn.swap(model), 1), {"Paddle": rivals}
