"""Workspace: named blobs, and the nets that run on them."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from adapter.caffe2 import blobs
from adapter.caffe2.files import BYTES, as_net, decode
from adapter.caffe2.net import Net
from adapter.caffe2.schema import is_message
from adapter.core.config import choose_device, current
from adapter.core.problem import check, whole
from adapter.errors import AdapterError
from adapter.plugins.caffe2 import Blob


class Int8Tensor(NamedTuple):
    data: np.ndarray
    scale: float
    zero_point: int


def _checked(name: str) -> str:
    check(isinstance(name, str), f"a blob's name is a str, not {type(name).__name__}")
    return name


def _net_of(operators: Iterable[Any]) -> SimpleNamespace:
    """In place of a NetDef, which would copy each operator's weights."""
    check(isinstance(operators, Iterable), f"operators must be a list, not {type(operators).__name__}")
    defs = [decode("OperatorDef", bytes(op), "the operator") if isinstance(op, BYTES) else op for op in operators]
    for each in defs:
        check(is_message(each, "OperatorDef"), f"an operator is an OperatorDef, not {type(each).__name__}")
    return SimpleNamespace(name="", op=defs)


class Workspace:
    """The functions of Caffe2's `workspace` module. A call that fails leaves every blob and net as it was."""

    def __init__(self, *, engine: str | None = None) -> None:
        choose_device(engine, current())
        self._engine = engine
        self._blobs: dict[str, blobs.Stored] = {}
        self._nets: dict[str, Net] = {}

    def Blobs(self) -> list[str]:
        return sorted(self._blobs)

    def HasBlob(self, name: str) -> bool:
        return _checked(name) in self._blobs

    def CreateBlob(self, name: str) -> bool:
        """Reserve a name, so that a net which reads it can be created before it is fed."""
        self._blobs.setdefault(_checked(name), None)
        return True

    def FeedBlob(self, name: str, arr: Any, device_option: Any = None) -> bool:
        """Store a copy of any framework's tensor, or a string. The engine decides the device, not `device_option`."""
        self._blobs[_checked(name)] = blobs.store(arr)
        return True

    def FetchBlob(self, name: str) -> Any:
        """A copy: a NumPy array, bytes for a string, or for an Int8 tensor a `Blob` with its scale and zero point."""
        return blobs.fetch(name, self._blob(name))

    def FetchBlobs(self, names: Iterable[str]) -> list[Any]:
        return [self.FetchBlob(name) for name in names]

    def FetchInt8Blob(self, name: str) -> Int8Tensor:
        blob = self.FetchBlob(name)
        check(isinstance(blob, Blob), f"blob {name!r} has no scale: use FetchBlob")
        return Int8Tensor(blob.data, blob.scale, blob.zero_point)

    def SerializeBlob(self, name: str) -> bytes:
        """The bytes of a BlobProto."""
        return blobs.serialize(name, self._blob(name) or self.FetchBlob(name))

    def DeserializeBlob(self, name: str, serialized: bytes) -> None:
        self._blobs[_checked(name)] = blobs.deserialize(serialized)

    def ResetWorkspace(self) -> bool:
        self._blobs, self._nets = {}, {}
        return True

    def RunOperatorOnce(self, operator: Any) -> bool:
        return self._run(Net(_net_of([operator]), self._engine))

    def RunOperatorsOnce(self, operators: Iterable[Any]) -> bool:
        return self._run(Net(_net_of(operators), self._engine))

    def RunNetOnce(self, net: Any) -> bool:
        """`net` is a NetDef, or whatever `load_net` takes."""
        return self._run(Net(as_net(net), self._engine))

    def CreateNet(self, net: Any, overwrite: bool = False, input_blobs: Iterable[str] | None = None) -> bool:
        """Check a net and keep it under its name. `RunNet` compiles it once for each set of input shapes."""
        proto, created = as_net(net), [_checked(name) for name in input_blobs or ()]
        check(proto.HasField("name"), "CreateNet needs a net that has a name")
        check(overwrite or proto.name not in self._nets, f"net {proto.name!r} exists: pass overwrite=True")
        checked = Net(proto, self._engine)
        checked.check_inputs({*self._blobs, *created})
        for name in (*created, *checked.writes):
            self.CreateBlob(name)
        self._nets[proto.name] = checked
        return True

    def RunNet(self, name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
        """Run a created net, given its name or its NetDef. With `allow_fail`, a failed run returns False."""
        name = name if isinstance(name, str) else as_net(name).name
        check(name in self._nets, f"there is no net {name!r}: call CreateNet first")
        num_iter = whole("num_iter", num_iter, 0)
        try:
            return self._run(self._nets[name], num_iter)
        except AdapterError:
            if allow_fail:
                return False
            raise

    def _blob(self, name: str) -> blobs.Stored:
        check(self.HasBlob(name), f"there is no blob {name!r}")
        return self._blobs[name]

    def _run(self, net: Net, iterations: int = 1) -> bool:
        written: dict[str, blobs.Stored] = {}
        for _ in range(iterations):
            written = net.run(self._blobs | written, net.data, net.writes)
        self._blobs |= written
        return True
