"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.problem import BOTH_WAYS, FORWARD, NOTHING, Descs, Direction, Problem, check, check_desc, one_of
from adapter.core.quant import Quant
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.primitives.weighted import UNIT, as_quants

GATES = {"vanilla": 1, "lstm": 4, "gru": 3, "lbr_gru": 3}
_REVERSED = {"forward": (False,), "reverse": (True,), "concat": (False, True), "sum": (False, True)}


@dataclass(frozen=True, slots=True)
class RNN(Problem):
    """src is (T, N, C), the weights (L, D, C or H, G, H), the bias (L, D, G, H) and the state (L, D, S, N, H).

    It writes `dst` and `final_state`. Each direction is its own stack of layers; an omitted bias or state is zero.
    With `quant` it is an int8 LSTM, whose scales multiply, unlike those elsewhere: the data are
    u8 = round(x * scale + zero_point) and the weights s8 = round(w * scale). Inputs that are still floats are
    quantised so on the way in, and with a "dst" entry, so is the result on the way out.
    """

    src: MemoryDesc
    weights_layer: MemoryDesc
    weights_iter: MemoryDesc
    bias: MemoryDesc | None = None
    state: MemoryDesc | None = None
    _: KW_ONLY
    cell: str = "lstm"
    activation: str = "tanh"  # of a vanilla cell
    direction: str = "forward"
    quant: Mapping[str, Quant] | None = None

    def __post_init__(self) -> None:
        gates, quant = GATES[one_of("cell", self.cell, GATES)], as_quants(self.quant)
        one_of("activation", self.activation, ("tanh", "relu", "logistic"))
        check(
            self.cell == "vanilla" or self.activation == "tanh",
            f"only a vanilla cell has an activation, not {self.cell}",
        )
        directions = len(_REVERSED[one_of("direction", self.direction, _REVERSED)])
        check(not quant or self.cell == "lstm", f"only an lstm runs in int8, not {self.cell}")
        check_desc("src", self.src, (*FLOATS, DataType.u8) if quant else FLOATS, [3])
        check_desc("weights_layer", self.weights_layer, (*FLOATS, DataType.s8, DataType.s16) if quant else FLOATS, [5])
        (layers, *_, hidden), (_, batch, inputs) = self.weights_layer.shape, self.src.shape
        check(
            layers and hidden and inputs, f"src {self.src.shape} or weights_layer {self.weights_layer.shape} is empty"
        )
        check(
            layers == 1 or inputs == hidden,
            f"{layers} layers need as many inputs as hidden units, not {inputs} and {hidden}",
        )
        shapes = {
            "weights_layer": (inputs, gates, hidden),
            "weights_iter": (hidden, gates, hidden),
            "bias": (self._slots, hidden),
            "state": (1 + (self.cell == "lstm"), batch, hidden),
        }
        for name, shape in shapes.items():
            if (desc := getattr(self, name)) is not None or name == "weights_iter":
                is_quantised = quant and name.startswith("weights")
                check_desc(
                    name,
                    desc,
                    (*FLOATS, DataType.s16 if desc and desc._packing else DataType.s8) if is_quantised else FLOATS,
                )
                needs = (
                    f"a {self.direction} {self.cell} on src {self.src.shape} needs shape {(layers, directions, *shape)}"
                )
                check(desc.shape == (layers, directions, *shape), f"{name} has shape {desc.shape}, but {needs}")
        if quant:
            check(not (quant.src._is_vector or quant.dst._is_vector), "only the weights' scale may be a vector")
            check(quant.weights.zero_point == 0, "the weights of an int8 LSTM have no zero point")
            quant.weights._arrays(gates * hidden, DataType.s8)
            for data in (quant.src, quant.dst):
                data._arrays(1, DataType.u8)
        self._set(quant=quant)

    @property
    def _slots(self) -> int:
        """An lbr_gru has a fourth bias, for the recurrent part of its last gate."""
        return GATES[self.cell] + (self.cell == "lbr_gru")

    @property
    def _reversed(self) -> tuple[bool, ...]:
        return _REVERSED[self.direction]

    @property
    def _quants(self) -> Any:
        return self.quant

    @property
    def directions(self) -> tuple[Direction, ...]:
        return FORWARD if self.quant else BOTH_WAYS

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        named = ("src", "weights_layer", "weights_iter", "bias", "state")
        inputs = {name: desc for name in named if (desc := getattr(self, name)) is not None}
        (layers, directions, *_, hidden), (steps, batch, _) = self.weights_layer.shape, self.src.shape
        real = self.src.dtype if self.src.dtype.is_float else DataType.f32
        dtype = DataType.u8 if self.quant and self._quants.dst != UNIT else real
        dst = self.src.replace(shape=(steps, batch, hidden * (1 + (self.direction == "concat"))), dtype=dtype)
        shape = (layers, directions, 1 + (self.cell == "lstm"), batch, hidden)
        final = MemoryDesc(shape, self.state.dtype if self.state else real, "ldsnc")
        # The workspace is empty: the backward pass runs the forward one again, and keeps one direction at a time.
        workspace = {} if direction is Direction.forward_inference else {"workspace": NOTHING}
        if direction.is_forward:
            return inputs, {"dst": dst, "final_state": final, **workspace}
        gradients = {f"diff_{name}": desc.replace() for name, desc in inputs.items()}
        return inputs | {"diff_dst": dst, "diff_final_state": final, **workspace}, gradients


def _problem(descs: Descs, *options: Any) -> RNN:
    given = (descs.get(name) for name in ("src", "weights_layer", "weights_iter", "bias", "state"))
    return RNN(*given, **dict(zip(("cell", "activation", "direction", "quant"), options, strict=True)))  # type: ignore[arg-type]


_RNN = Operation(_problem, ("dst", "final_state"))


def rnn(
    x: Any,
    weights_layer: Any,
    weights_iter: Any,
    bias: Any = None,
    state: Any = None,
    *,
    cell: str = "lstm",
    activation: str = "tanh",
    direction: str = "forward",
    quant: Mapping[str, Quant] | None = None,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Returns (y, state). x is tnc, or with `layout="ntc"`, batch first; see `adapter.RNN` for the rest."""
    given = {"src": x, "weights_layer": weights_layer, "weights_iter": weights_iter}
    given |= {name: value for name, value in (("bias", bias), ("state", state)) if value is not None}
    return call(_RNN, given, (cell, activation, direction, as_quants(quant)), engine, out, layout)
