"""Train a small network to tell which of three photographs a patch was cut from, with Paddle's layers and with ours."""

import argparse
import copy
import time
import warnings

import numpy as np
import paddle
from paddle import nn
from skimage import data

import adapter

PHOTOGRAPHS = [data.astronaut(), data.chelsea(), data.rocket()]
SIZE = 32


def patches(count: int, seed: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    rng = np.random.default_rng(seed)
    labels, pixels = rng.integers(len(PHOTOGRAPHS), size=count), []
    for label in labels:
        top, left = rng.integers(np.subtract(PHOTOGRAPHS[label].shape[:2], SIZE))
        pixels.append(PHOTOGRAPHS[label][top : top + SIZE, left : left + SIZE])
    images = adapter.convert(np.stack(pixels), "NHWC", "NCHW", dtype="f32", scale=1 / 64, zero_point=128, to="paddle")
    return images, paddle.to_tensor(labels)


def block(inputs: int, outputs: int) -> nn.Layer:
    convolution = nn.Conv2D(inputs, outputs, 3, padding=1, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), nn.ReLU(), nn.MaxPool2D(2))


def train(name: str, model: nn.Layer, steps: int) -> None:
    optimizer, losses, start = paddle.optimizer.Momentum(0.02, parameters=model.parameters()), [], time.perf_counter()
    for step in range(steps):
        images, labels = patches(32, step)
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    seconds = time.perf_counter() - start
    images, labels = patches(256, steps)
    accuracy = float((model.eval()(images).argmax(1) == labels).astype("float32").mean())
    curve = " ".join(f"{each:.3f}" for each in losses[:: max(1, steps // 5)])
    print(f"{name:8} {seconds:5.1f} s; loss {curve}; accuracy on new patches {accuracy:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    warnings.filterwarnings("ignore", "When training")  # Paddle's batch norm says so on every run
    paddle.seed(0)
    head = (nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(32, len(PHOTOGRAPHS)))
    model = nn.Sequential(block(3, 16), block(16, 32), block(32, 32), *head)
    train("Paddle", copy.deepcopy(model), steps)
    train("adapter", adapter.paddle.nn.swap(model), steps)


if __name__ == "__main__":
    main()
