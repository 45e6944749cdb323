"""The problems of cases.toml, against the faster of oneDNN and PyTorch. Each result is first checked against theirs."""

import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onednn
import torch
import torch.nn.functional as F
from timing import Call, Case, random_tensor

import adapter
from adapter import MemoryDesc
from adapter.engines.cpu.library import chosen_isa

CASES = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
BLOCK = max(chosen_isa().lanes, 8)
PEER = "oneDNN and PyTorch"


def _label(dims: list[int]) -> str:
    return "x".join(map(str, dims))


def _layouts(rank: int) -> list[str]:
    spatial = "dhw"[5 - rank :]
    return [f"nc{spatial}", f"n{spatial}c", f"nC{spatial}{BLOCK}c"]


def plain_copies(nbytes: int) -> dict[str, Call]:
    """Copies that read and write this many bytes in all: NumPy's, and oneDNN's on every thread."""
    source = random_tensor(MemoryDesc((nbytes // 8,), "f32"))
    threaded = onednn.reorder(source, source.desc)
    return {
        "oneDNN's copy": threaded,
        "memcpy": partial(np.copyto, threaded.buffers["dst"].data.view("f"), source.data),
    }


def _require_close(name: str, ours: adapter.Tensor, theirs: np.ndarray, tolerance: float) -> None:
    if not np.abs(ours.numpy().astype("f") - theirs.astype("f")).max() <= tolerance * np.abs(theirs.astype("f")).max():
        raise SystemExit(f"{name}: the result is wrong")


def _case(name: str, ours: Call, result: adapter.Tensor, peer: onednn.Op, output: str, theirs: Call | None) -> Case:
    """Where oneDNN has only its generic fallback and PyTorch has nothing, there is no rival but the copy."""
    ours(), peer()
    _require_close(name, result, adapter.from_buffer(peer.buffers[output], result.desc).numpy(), 1e-5)
    used = ("diff_src", "diff_dst", *["src"] * ("lrn" in name)) if output == "diff_src" else ("src", "dst")
    groups = (
        {PEER: {"oneDNN": peer} | ({"PyTorch": theirs} if theirs else {})} if theirs or not peer.is_fallback else {}
    )
    return name, ours, groups | {"copy": plain_copies(sum(peer.buffers[each].desc.nbytes for each in used))}


def reorder() -> Iterator[Case]:
    for case in CASES["reorder"]:
        src, dst = (random_tensor(MemoryDesc(case["dims"], *case[side].split(":"))) for side in ("src", "dst"))
        is_plain = src.format.is_plain and dst.format.is_plain
        theirs = partial(dst.to("torch").clone().copy_, src.to("torch")) if is_plain else None
        name, ours = f"{_label(case['dims'])} {case['src']} > {case['dst']}", partial(adapter.reorder, src, out=dst)
        yield _case(name, ours, dst, onednn.reorder(src, dst.desc), "dst", theirs)


def _both_ways(
    name: str, dims: list[int], problem_of: Callable[..., Any], function: Callable[..., Any]
) -> Iterator[Case]:
    for tag in _layouts(len(dims)):
        src = random_tensor(MemoryDesc(dims, "f32", tag))
        problem, x = problem_of(src.desc), src.to("torch").requires_grad_() if src.format.is_plain else None
        forward = adapter.primitive(problem)
        dst, theirs = forward(src=src)["dst"], None if x is None else partial(function, x)
        peer = onednn.pooling_or_lrn(problem, {"src": src})
        yield _case(f"{name} {tag} forward", partial(forward, src=src, dst=dst), dst, peer, "dst", theirs)

        known = {"src": src, "diff_dst": random_tensor(dst.desc)}
        peer, backward = onednn.pooling_or_lrn(problem, known), adapter.primitive(problem, "backward")
        known |= adapter.primitive(problem, "forward_training")(src=src) | {"diff_src": adapter.empty(src.desc)}
        if x is not None:
            with torch.enable_grad():
                theirs = partial(torch.autograd.grad, function(x), x, known["diff_dst"].to("torch"), retain_graph=True)
        ours = partial(backward, **{each: known[each] for each in backward.descs})
        yield _case(f"{name} {tag} backward", ours, known["diff_src"], peer, "diff_src", theirs)


def pooling() -> Iterator[Case]:
    for case in CASES["pooling"]:
        dims, algorithm, kernel, stride, pad = case.values()
        options = {} if algorithm == "max" else {"count_include_pad": "include" in algorithm}
        function = getattr(F, f"{algorithm[:3]}_pool{len(dims) - 2}d")
        yield from _both_ways(
            f"{_label(dims)} {algorithm[:3]} k{kernel}s{stride}",
            dims,
            partial(adapter.Pooling, algorithm=algorithm, kernel=kernel, stride=stride, padding=pad),
            partial(function, kernel_size=kernel, stride=stride, padding=pad, **options),
        )


def lrn() -> Iterator[Case]:
    for case in CASES["lrn"]:
        dims, size = case.values()
        problem, function = partial(adapter.LRN, size=size), partial(F.local_response_norm, size=size)
        yield from _both_ways(f"{_label(dims)} lrn{size}", dims, problem, function)


def convolution() -> Iterator[Case]:
    """Inference with a bias. Each library picks its layouts and packs its weights; oneDNN also tries blocks."""
    for case in CASES["convolution"]:
        groups, dilation, dims, channels, kernel, stride, pad = ({"groups": 1, "dilation": 1} | case).values()
        given = [torch.randn(shape) for shape in (dims, (channels, dims[1] // groups, kernel, kernel), (channels,))]
        src, weights = (MemoryDesc(each.shape, "f32", "any") for each in given[:2])
        problem = adapter.Convolution(
            src, weights, MemoryDesc((channels,), "f32"), stride=stride, padding=pad, dilation=dilation, groups=groups
        )
        planned = adapter.primitive(problem)
        name = f"{_label(dims)} > {channels} k{kernel}s{stride}g{groups}" + f"d{dilation}" * (dilation > 1)
        arguments = {each: adapter.empty(desc) for each, desc in planned.descs.items()}
        for each, values in zip(("src", "weights", "bias"), given, strict=True):
            adapter.reorder(values.reshape(arguments[each].shape), out=arguments[each])
        _require_close(name, planned(**arguments)["dst"], F.conv2d(*given, stride, pad, dilation, groups).numpy(), 1e-4)
        rivals = {tag: onednn.convolution(problem, tag) for tag in ("any", _layouts(4)[2])}
        usable: dict[str, Call] = {tag: op for tag, op in rivals.items() if tag == "any" or not op.is_fallback}
        yield name, partial(planned, **arguments), {"oneDNN": usable}
