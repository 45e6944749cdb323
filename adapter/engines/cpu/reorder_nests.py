"""Writes a reorder's tiles, and the order in which it takes them, into the tables of its plan."""

from __future__ import annotations

from math import prod
from typing import Any

from adapter.engines.cpu.library import Kernel, constant
from adapter.engines.cpu.reorder_tiles import Move, Tile
from adapter.layout.loops import Loop

_SRC, _DST = 1, 2  # places in a loop


def nest_choices(kernel: Kernel, move: Move, cuts: list[Tile], both_orders: bool) -> list[dict[str, Any]]:
    """The plan's fields with tiles in the source's order, and if asked and that differs, in the destination's.

    The first reads in long streams. The second keeps threads from writing the same lines, which is slow if they share
    no cache.
    """
    tiles = [_struct(cut, kernel) for cut in cuts]
    lays_out_scales = move.quantized and any(tile["scale_varies"] for tile in tiles)
    together = 1 if lays_out_scales else len(tiles)  # another nest would overwrite those
    orders = [[_outer_loops(cut, side) for cut in cuts] for side in (_SRC, _DST)[: 1 + both_orders]]
    choices = []
    for order in orders[: 1 if orders[0] == orders[-1] else 2]:
        nests = [tile | _walk(loops, kernel) for tile, loops in zip(tiles, order, strict=True)]
        table = kernel.table("struct reorder_nest", nests)
        choices.append({"stream": move.stream, "count": len(nests), "together": together, "nests": table})
    return choices


def _outer_loops(cut: Tile, side: int) -> list[dict[str, Any]]:
    whole = ({"step": loop, "cuts": constant("whole")} for loop in cut.free)
    loops = [*cut.run.steps, *cut.columns.steps, *cut.rows.steps, *cut.repeats.steps, *whole]
    return sorted(loops, key=lambda loop: abs(loop["step"][_DST if cut.nest.zeros else side]))


def _walk(loops: list[dict[str, Any]], kernel: Kernel) -> dict[str, Any]:
    tiles = prod(loop["step"][0] for loop in loops)
    return {"depth": len(loops), "tiles": tiles, "loops": kernel.table("struct tile_loop", loops)}


def _struct(cut: Tile, kernel: Kernel) -> dict[str, Any]:
    """Its `struct reorder_nest`, less the loops from tile to tile."""
    nest, run, columns, rows = cut.nest, cut.run, cut.columns, cut.rows
    row = columns.size * (run.size + nest.padding) if run.loops else columns.size + nest.padding
    row_dst, row_scale = rows.offsets("dst"), rows.offsets("scale")
    whole_rows = not run.steps and not columns.steps and cut.first.dst == 1
    dense = whole_rows and row_dst == list(range(0, row * rows.size, row))
    inner = run.loops[0] if run.loops else Loop(1, 1, 1)
    tables = {"column_src": columns.offsets("src"), "column_scale": columns.offsets("scale")}
    tables |= {"row_src": rows.offsets("src"), "row_dst": row_dst, "row_scale": row_scale}
    if cut.packs_windows or cut.gather == "from_words":
        tables["row_words"] = [offset * cut.move.dst.bits // 32 for offset in row_dst]
    shuffles = {"shuffles": cut.shuffles.table(kernel)} if cut.shuffles else {}
    return shuffles | {
        "gather": constant(cut.gather),
        "dense": dense,
        "in_quads": cut.in_quads,
        "in_eights": cut.in_quads and cut.fills_eights,
        "rows_on_lines": not any(offset % 16 for offset in row_dst),
        "scale_varies": bool(inner.scale or any(tables["column_scale"]) or (dense and any(row_scale))),
        "one_scale": not (inner.scale or any(tables["column_scale"]) or any(row_scale)),
        "start": (0, nest.src, nest.dst, nest.scale),
        "run": inner,
        "repeat": cut.repeats.loops[0] if cut.repeats.loops else Loop(1, 0, 0),
        "padding": nest.padding,
        "columns": columns.size,
        "rows": rows.size,
        "column_step": columns.step("src"),
        "row_step": rows.step("dst"),
        **{name: kernel.table("int64_t", offsets) for name, offsets in tables.items()},
    }
