"""Paddle's conventions: `accelerate` for inference, and `nn` for training."""

from adapter.paddle import nn
from adapter.paddle.accelerated import accelerate

__all__ = ["accelerate", "nn"]
