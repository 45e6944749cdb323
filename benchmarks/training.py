"""Whole training steps, against Paddle's eager mode."""

import copy
import os
import warnings
from collections.abc import Iterator
from typing import Any

from timing import Call

import adapter


def training() -> Iterator[tuple[str, Call, dict[str, dict[str, Call]]]]:
    """Forward, backward and a momentum update. Paddle gets one thread or all, whichever is faster."""
    import paddle  # only here, so that its thread settings cannot touch another suite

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
    counts = {1, len(os.sched_getaffinity(0))}
    rivals = {f"{threads} threads": stepper(copy.deepcopy(model), threads) for threads in counts}
    yield "ResNet-18 step, batch 8", stepper(adapter.paddle.nn.swap(model), 1), {"Paddle": rivals}
