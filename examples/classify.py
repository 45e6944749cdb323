"""Classify a photograph with a pretrained ResNet-50: in Paddle, accelerated, and accelerated in int8.

The weights are timm's `resnet50.a1_in1k` (Apache-2.0), downloaded from the Hugging Face Hub on the first run.
"""

import time
from typing import Any

import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import data, transform

import adapter

CATS = range(281, 286)  # ImageNet's classes


def pretrained(name: str) -> Any:
    stored = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    stored["fc.weight"] = np.ascontiguousarray(stored["fc.weight"].T)
    model = getattr(paddle.vision.models, name)()
    theirs = {
        key: key.replace("._mean", ".running_mean").replace("._variance", ".running_var") for key in model.state_dict()
    }
    model.set_state_dict({key: stored[other] for key, other in theirs.items()})
    model.eval()
    return model


def as_batch(*photographs: np.ndarray) -> Any:
    """The central square of each, scaled and normalised as for ImageNet."""
    squares = []
    for pixels in photographs:
        side = min(pixels.shape[:2])
        top, left = ((size - side) // 2 for size in pixels.shape[:2])
        squares.append(transform.resize(pixels[top : top + side, left : left + side], (224, 224)))
    normalised = (np.stack(squares) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return adapter.convert(normalised.astype(np.float32), "NHWC", "NCHW", to="paddle")


def main() -> None:
    model, cat = pretrained("resnet50"), as_batch(data.chelsea())
    others = as_batch(data.astronaut(), data.coffee(), data.rocket())
    fast = adapter.paddle.accelerate(model)
    int8 = adapter.paddle.accelerate(model, calibration=[others])
    for name, classify in (("Paddle", model), ("f32", fast), ("int8", int8)):
        with paddle.no_grad():
            classify(cat)  # the first call builds the graph
            start = time.perf_counter()
            scores = paddle.nn.functional.softmax(classify(cat)).numpy()[0]
            took = time.perf_counter() - start
        best = int(scores.argmax())
        print(f"{name:7}{took * 1e3:6.1f} ms  class {best}{', a cat' * (best in CATS)} ({scores[best]:.0%})")
    print(fast.report())


if __name__ == "__main__":
    main()
