"""Runs a chain over whole tensors, piece by piece: to store the result, or to sum it by channel."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, lcm
from typing import Any

from adapter.engines.cpu.chain import Chain, Image, Parameter, image
from adapter.engines.cpu.library import Isa, Kernel, Run, constant
from adapter.engines.cpu.tiling import ceil_div, even_piece, round_up, stream_choices
from adapter.layout import DataType, MemoryDesc

_PIECE = 4096  # elements
_FEW_TASKS = 32
_SMALL_PLANE = 100  # pixels, which are summed faster with the channels in lanes
_WIDEST_SUMMED, _FEWEST_SUMMED = 384, 32  # channels; and pixels, which repay merging their sums


def _cut(
    kernel: Kernel,
    isa: Isa,
    chain: Chain,
    source: str,
    others: list[str],
    widest: int,
    per_image: bool,
    is_summed: bool = False,
) -> tuple[dict[str, Any], dict[str, Image]]:
    """The fields of a pointwise plan. The tensors are native, or if `widest` is 0, one flat run each."""
    desc = chain.descs[source]
    if not widest:
        flat = {name: MemoryDesc((1, desc.size), chain.descs[name].dtype) for name in (source, *others)}
        images, count = {name: image(each) | {"block": max(desc.size, 1)} for name, each in flat.items()}, 1
    else:
        images = {name: image(chain.descs[name]) for name in (source, *others)}
        count = 1 if desc.ndim == 2 else desc.shape[0]
    if count and not per_image and all(each["block"] == each["channels"] for each in images.values()):
        images, count = {name: each | {"pixels": each["pixels"] * count} for name, each in images.items()}, 1
    planar = bool(widest) and all(each["block"] == 1 < each["pixels"] for each in images.values())
    planar &= not is_summed or images[source]["pixels"] > _SMALL_PLANE or images[source]["channels"] < isa.lanes
    if planar:
        for each in images.values():
            each.update(channels=each["pixels"], block=each["pixels"], pixels=each["channels"])
    first, is_f32 = images[source], desc.dtype is DataType.f32
    is_blocked = all(1 < each["block"] == first["block"] < each["channels"] for each in images.values())
    if len({each["block"] for each in images.values()}) > 1:  # a square piece suits every layout
        widest = 64
    elif is_summed and is_f32 and first["block"] % isa.lanes == 0:
        widest = _WIDEST_SUMMED if first["block"] <= _WIDEST_SUMMED else widest  # whole pixels are read where they lie
    channels = (
        first["block"] if is_blocked else even_piece(first["channels"], _PIECE if planar else widest or _PIECE, 16)
    )
    is_whole = all(each["block"] == channels for each in images.values()) and first["channels"] % channels == 0
    may_adjoin = (planar and is_f32) or channels <= constant("most_dense")  # such planes need no staging, however long
    dense = is_whole and channels % isa.lanes > 0 and may_adjoin
    if is_summed:
        dense &= not planar and lcm(channels, isa.lanes) <= constant("most_period")
    if dense:  # pieces of whole vectors are used where they lie
        pixels = even_piece(
            first["pixels"], _PIECE // channels, isa.lanes // gcd(channels, isa.lanes) if planar else isa.lanes
        )
    else:
        fewest = _FEWEST_SUMMED if is_summed and not planar and channels <= _WIDEST_SUMMED else 1
        pixels = even_piece(first["pixels"], max(_PIECE // round_up(channels, isa.lanes), fewest))
    fields = {"src": first, "planar": planar, "images": count, "tile_pixels": pixels, "tile_channels": channels}
    return fields | {"chain": chain.struct(kernel, images), "floats": chain.floats, "dense": dense}, images


def store(isa: Isa, chain: Chain, source: str, target: str, flat: bool = False) -> Run:
    """target = chain(source). The chain's first two arguments are these."""
    chain.arguments[:2] = source, target
    descs = chain.descs
    kernel = Kernel("pointwise", isa, descs[source].size * (1 + len(chain.steps)))
    fields, images = _cut(
        kernel, isa, chain, source, [target, *chain.operands], 0 if flat else _PIECE, chain.tells_images
    )
    choices = [{"dst": images[target] | {"stream": stream}} for stream in stream_choices(2 * descs[target].nbytes)]
    return kernel.fill(choices, **fields).on(*chain.arguments)


def sums(
    isa: Isa,
    chain: Chain,
    source: str,
    into: Sequence[str | None] = (),
    times: tuple[str, Parameter] | None = None,
    deviations: bool = False,
    per_image: bool = False,
) -> Run:
    """Two sums for each channel: of chain(source), and of its squared deviations or its products.

    `into` names their f32 vectors; without it, they go to `sums`, as two rows of f64. `times` names the other factor,
    and what to take from that first.
    """
    chain.arguments[:2] = source, None if into else "sums"
    desc, factor = chain.descs[source], Chain(chain.descs, chain.arguments)
    if times:
        factor.add("add", times[1], 1.0, operand=times[0])
    kernel = Kernel("channel_sums", isa, desc.size * 2)
    fields, images = _cut(kernel, isa, chain, source, chain.operands + factor.operands, 128, per_image, is_summed=True)
    tiles = [ceil_div(fields["src"][axis], fields[f"tile_{axis}"]) for axis in ("pixels", "channels")]
    across, along = tiles if fields["planar"] else tiles[::-1]
    results = fields["images"] if per_image else 1
    splits = max(1, min(ceil_div(_FEW_TASKS, max(across * results, 1)), along * (1 if per_image else fields["images"])))
    return kernel.fill(
        values=fields,
        second=constant("squared_deviations" if deviations else "products" if factor.steps else "no_second"),
        per_image=per_image,
        factor=factor.struct(kernel, images),
        splits=splits,
        rounded=[chain.index(name) if name else 0 for name in into],
    ).on(*chain.arguments)
