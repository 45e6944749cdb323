"""Predictor: a net and its weights, as a function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from adapter.caffe2.blobs import Stored, fetch, store
from adapter.caffe2.files import as_net
from adapter.caffe2.net import Net
from adapter.core.config import choose_device, current
from adapter.core.problem import check


class Predictor:
    """Runs `init_net` once. It computes only the outputs of `predict_net`, so the steps between them can be fused.

    Each net is a NetDef, or whatever `load_net` takes. `outputs` names the blobs that `run` returns.
    """

    def __init__(self, init_net: Any, predict_net: Any, *, engine: str | None = None) -> None:
        choose_device(engine, current())
        proto = as_net(predict_net)
        net, init = Net(proto, engine), Net(as_net(init_net), engine)
        check(net.operators, f"{net.title} has no operators")
        self._net, self._external = net, list(proto.external_input) or list(net.needs)
        self.outputs: tuple[str, ...] = tuple(proto.external_output) or net.operators[-1].outputs[:1]
        for name in self.outputs:
            exists = name in net.writes or name in init.writes or name in self._external
            check(exists, f"no operator of {net.title} writes its output {name!r}")
        self._state = [name for name in net.needs if name in net.writes]  # such as running statistics
        self._blobs = init.run({}, (), {*net.needs, *self.outputs})
        read = [name for name in {**dict.fromkeys(self._external), **net.needs} if name in net.needs]
        self._unfilled = [name for name in read if name not in self._blobs]
        if read and not self._unfilled and read[0] not in net.data:  # the init net filled the image with a placeholder
            self._unfilled = [name for name in net.needs if name in net.data][:1]

    def run(self, inputs: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
        """The outputs as NumPy arrays, for a list of tensors or a dict of them by name."""
        is_valid = isinstance(inputs, list | tuple | Mapping)
        check(is_valid, f"the inputs must be a list or a dict, such as [x], not {type(inputs).__name__}")
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(self._names(len(inputs)), inputs, strict=True))
        for name in inputs:
            check(name in self._net.needs or name in self._external, f"{self._net.title} has no input {name!r}")
        fed: dict[str, Stored] = {name: store(value) for name, value in inputs.items()}
        blobs = self._blobs | fed
        blobs |= self._net.run(blobs, fed, (*self.outputs, *self._state))
        results = [fetch(name, blobs.get(name)) for name in self.outputs]
        self._blobs = self._blobs | fed | {name: blobs[name] for name in self._state}
        return results

    def report(self) -> str:
        """Each step of the last run, with its implementation, layouts and time."""
        check(self._net.report, "there is no report before the first run")
        return "\n".join(part() for part in self._net.report)

    def _names(self, count: int) -> list[str]:
        """Caffe2 feeds the first external inputs, but many published nets list the image after the weights."""
        if count == len(self._unfilled):
            return self._unfilled
        check(count <= len(self._external), f"{self._net.title} has {len(self._external)} inputs, not {count}")
        return self._external[:count]
