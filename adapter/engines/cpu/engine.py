"""Host memory."""

from __future__ import annotations

import numpy as np

from adapter.core.arrays import address, host_array, raw_bytes
from adapter.core.protocols import Engine
from adapter.core.tensor import Tensor
from adapter.engines.cpu.library import chosen_isa, supported_isas


class CPU(Engine):
    kind = "cpu"

    def unavailable(self, device: str) -> str | None:
        return None if device in ("cpu", "cpu:0") else "there is one CPU engine, called cpu"

    def describe(self) -> str:
        return f"instruction set {chosen_isa().name} (this processor runs {', '.join(supported_isas())})"

    def allocate(self, nbytes: int, device: str, zeroed: bool) -> tuple[int, object]:
        owner = (np.zeros if zeroed else np.empty)(nbytes + 63, np.uint8)
        return (address(owner) + 63) & -64, owner

    def copy(self, dst: Tensor, src: Tensor) -> None:
        host_array(raw_bytes(dst))[:] = host_array(raw_bytes(src))

    def array(self, tensor: Tensor) -> np.ndarray:
        return host_array(tensor)
