"""Launches the steps of a recurrent layer: one between products, or where a step is short, all with their products."""

from __future__ import annotations

from collections.abc import Sequence

from adapter.engines.cuda import hardware
from adapter.engines.cuda.launch import Call, Launch, Step
from adapter.engines.cuda.sources import Fields, constant
from adapter.engines.cuda.threads import (
    DECLARED_BYTES,
    PACK_BYTES,
    THREADS,
    blocks_for,
    ceil_div,
    divisor,
    power_of_two,
)
from adapter.primitives.rnn import RNN

_MOST_PRODUCTS = 2**28  # in a step. Past it, the GEMM is faster, and takes longer than the host does to launch it.
_MOST_TURNS, _MOST_BLOCKS = 8, 2**26  # each turn holds 16 weights


def _structs(problem: RNN) -> tuple[Fields, Fields]:
    *_, gates, width = problem.weights_iter.shape
    form = {"cell": constant(problem.cell), "activation": constant(problem.activation)}
    return form | {"gates": gates, "slots": problem._slots}, {"batch": problem.src.shape[1], "hidden": divisor(width)}


def one_step(problem: RNN, name: str, arguments: Sequence[str | None], second_half: bool = False) -> Launch:
    (form, fields), count = _structs(problem), problem.src.shape[1] * problem.weights_iter.shape[-1]
    return Launch(f"rnn.{name}", blocks_for(count), arguments, form | {"second_half": second_half}, fields)


def every_step(problem: RNN, is_forward: bool, arguments: Sequence[str | None], time: int) -> list[Step]:
    """From the step that the arguments point to, on or back in `time`. Empty if they must go one at a time."""
    (steps, batch, _), (*_, gates, width) = problem.src.shape, problem.weights_iter.shape
    units, gpu, packs = constant("units"), hardware.least(), ceil_div(width, 4)
    abreast = units // 4 * (4 if is_forward and gates > 1 else 1)
    turns = ceil_div(packs * (1 if is_forward else gates) * abreast, THREADS)
    is_short = steps * batch * width > 0 and batch * gates * width**2 <= _MOST_PRODUCTS and turns <= _MOST_TURNS
    if problem.quant or problem.cell == "gru" or not is_short:
        return []
    resident = 1 if turns > 4 else 2
    room = max(gpu.shared_bytes // resident, 48 * 1024) - DECLARED_BYTES - 1024
    row_bytes, sums_bytes = turns * THREADS // abreast * PACK_BYTES, (THREADS // 32 * 4 * abreast + units) * 4
    sequences = power_of_two(ceil_div(batch, max(gpu.multiprocessors // ceil_div(width, units), 1)))
    sequences //= resident if sequences >= 16 else 1  # long blocks gain by a second beside them
    sequences = min(sequences, THREADS // units, power_of_two(room // 2 // sums_bytes + 1) // 2)
    staged = min(sequences, power_of_two((room - sequences * sums_bytes) // row_bytes + 1) // 2)
    tiles = ceil_div(width, units), ceil_div(batch, sequences)
    if steps * tiles[0] * tiles[1] > _MOST_BLOCKS:
        return []
    form, fields = _structs(problem)
    form |= {"is_forward": is_forward, "is_packed": width % 4 == 0, "turns": turns}
    form |= {"sequences": sequences, "staged": staged}
    fields |= {"time": time, "packs": divisor(packs), "tiles": list(map(divisor, tiles))}
    options: Fields = {"shared_bytes": staged * row_bytes + sequences * sums_bytes, "resident": resident}
    counters = (1 + steps * tiles[1]) * constant("counter_bytes")

    def start(call: Call) -> None:
        call.zero(call.allocate("counters", counters), counters)

    return [
        start,
        Launch("rnn.steps", steps * tiles[0] * tiles[1], [*arguments, "w", "counters"], form, fields, **options),
    ]
