"""The sliding window of a convolution or pooling, in Caffe2's three spellings and four kinds of padding."""

from __future__ import annotations

from collections.abc import Sequence

from adapter.caffe2.definition import Arguments
from adapter.caffe2.trace import Trace
from adapter.core.problem import check
from adapter.graph import Value
from adapter.primitives.window import Axis, per_axis

EXPLICIT, VALID, SAME, CAFFE = range(4)  # legacy_pad


def spelt(arguments: Arguments, name: str, default: int, minimum: int, parts: str = "hw") -> int | list[int]:
    """`kernels`, `kernel`, or `kernel_h` with `kernel_w`. Caffe2 takes the first that is complete."""
    if f"{name}s" in arguments and (values := arguments.integers(f"{name}s", minimum=minimum)):
        return values
    names = [f"{name}_{part}" for part in parts]
    if name not in arguments and all(each in arguments for each in names):
        return [arguments.integer(each, minimum=minimum) for each in names]
    return arguments.integer(name, minimum=minimum) if name in arguments else default


class Window:
    """A `kernel` of 0 is one that was not given."""

    def __init__(self, arguments: Arguments, kinds: Sequence[int] = (EXPLICIT, VALID, SAME, CAFFE)) -> None:
        self.channels_last = arguments.channels_last()
        self.is_global = arguments.flag("global_pooling")
        self.kernel = spelt(arguments, "kernel", 0, int(not self.is_global))
        self.stride, self.dilation = (spelt(arguments, name, 1, 1) for name in ("stride", "dilation"))
        self.pads, self.kind = spelt(arguments, "pad", 0, 0, "tlbr"), arguments.choice("legacy_pad", EXPLICIT, kinds)
        check(self.kind not in (VALID, SAME) or is_all(self.pads, 0), f"legacy_pad {self.kind} takes no pads")
        check(self.kind != SAME or is_all(self.dilation, 1), f"legacy_pad {SAME} takes no dilation")
        is_plain = is_all(self.pads, 0) and is_all(self.stride, 1)
        check(is_plain or not self.is_global, "global_pooling takes no pad or stride")
        ranks = {len(each) for each in (self.kernel, self.stride, self.dilation) if isinstance(each, list)}
        ranks |= {len(self.pads) / 2} if isinstance(self.pads, list) else set()  # type: ignore[arg-type]
        check(len(ranks) < 2 and ranks <= {1, 2, 3}, "kernels, strides, dilations and pads must agree on 1 to 3 axes")

    def padding(self, rank: int) -> list[tuple[int, int]]:
        pads = [self.pads] * (2 * rank) if isinstance(self.pads, int) else self.pads
        check(len(pads) == 2 * rank, f"pads has {len(pads)} values, but {rank} spatial axes need {2 * rank}")
        return list(zip(pads[:rank], pads[rank:], strict=True))

    def slide(self, trace: Trace, x: Value, kernel: Sequence[int] | int) -> tuple[Value, list[Axis]]:
        """The windows, with just enough padding after for the last of them, and the part of `x` that they start in."""
        check(3 <= len(x.shape) <= 5, f"its input must have rank 3 to 5, but has shape {x.shape}")
        rank, axes = len(x.shape) - 2, []
        named = (("kernel", kernel), ("stride", self.stride), ("dilation", self.dilation))
        options = zip(x.shape[2:], *(per_axis(*each, rank) for each in named), self.padding(rank), strict=True)
        for position, (size, taps, stride, dilation, (before, after)) in enumerate(options):
            reach = (taps - 1) * dilation + 1
            if self.kind == SAME:
                out = -(-size // stride)
                before = int(((out - 1) * stride + reach - size) / 2)
            elif self.kind == CAFFE:
                out = -(-(size + 2 * before - reach) // stride) + 1
                out -= before > 0 and (out - 1) * stride >= size + before
            else:
                out = (size + before + after - reach) // stride + 1
            check(out > 0, f"a window of {reach} is larger than the padded size of {size} in shape {x.shape}")
            if before < 0:  # SAME centres windows that are narrower than their stride
                x, size, before = trace.graph.slice(x, 2 + position, -before, size), size + before, 0
            after = max(0, (out - 1) * stride + reach - size - before)
            axes.append(Axis(size, out, taps, stride, dilation, before, after))
        return x, axes


def is_all(values: int | list[int], value: int) -> bool:
    return values == value if isinstance(values, int) else set(values) == {value}
