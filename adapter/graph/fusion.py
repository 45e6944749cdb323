"""Folds per-channel steps into weights, and fuses what follows a convolution or inner product into its post-ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from adapter.graph.steps import Step, Value, View, constant, readers
from adapter.layout import DataType
from adapter.primitives import post
from adapter.primitives.batch_norm import BatchNorm
from adapter.primitives.broadcast import Broadcast
from adapter.primitives.convolution import Convolution, Deconvolution
from adapter.primitives.depthwise import PRelu, ScaleShift
from adapter.primitives.eltwise import Eltwise
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.shuffle import Shuffle
from adapter.primitives.sum import Sum


class _Affine(NamedTuple):
    """(x - mean) * scale + shift, by channel, in f64."""

    mean: np.ndarray
    scale: np.ndarray
    shift: np.ndarray

    def then(self, other: _Affine) -> _Affine:
        return _Affine(self.mean, self.scale * other.scale, (self.shift - other.mean) * other.scale + other.shift)


def fuse(steps: list[Step], outputs: Sequence[Value]) -> list[Step]:
    """A step that absorbs its only reader takes that reader's place, where all that the two need is ready."""
    read_by, writer, kept = readers(steps, outputs), dict[Value, Step](), dict[Step, None]()
    with np.errstate(all="ignore"):
        for step in steps:
            for name, value in step.inputs.items():
                first = writer.get(value) if len(read_by[value]) == 1 else None
                if first and (_absorb(first, step, name) or _shuffle(first, step, writer)):
                    del kept[first]
                    first.outputs, first.absorbed = step.outputs, (*first.absorbed, step.label)
                    step = first
                    break
            kept[step] = None
            writer |= dict.fromkeys(step.outputs.values(), step)
    return list(kept)


def _floats(array: np.ndarray) -> Value:
    return constant(np.ascontiguousarray(array, np.float32))


def _affine(step: Step, source: str) -> _Affine | None:
    """The step as a function of its argument `source`, if it is a constant per-channel one."""
    x, problem = step.inputs[source], step.action
    others = {name: value for name, value in step.inputs.items() if name != source}
    dst = step.outputs.get("dst")
    is_image = 2 <= len(x.shape) <= 5 and x.desc.size and x.dtype is DataType.f32
    if not (is_image and dst and dst.desc == x.desc and all(value.tensor for value in others.values())):
        return None
    if not isinstance(problem, BatchNorm | ScaleShift | Broadcast) or not source.startswith("src"):
        return None
    given = {name: value.array.astype(np.float64).reshape(-1) for name, value in others.items()}
    if isinstance(problem, Broadcast):
        ((name, other),) = others.items()
        if other.desc.size not in (1, x.shape[1]) or problem._aligned(other.desc)[1] != other.desc.size:
            return None
        given = {"shift" if problem.algorithm == "add" else "scale": given[name]}
    elif isinstance(problem, BatchNorm):
        if not problem.use_global_stats or problem.fuse_bn_relu:
            return None
        given["scale"] = given.get("scale", 1.0) / np.sqrt(given["variance"] + problem.epsilon)
    parts = [np.broadcast_to(given.get(name, float(name == "scale")), x.shape[1]) for name in _Affine._fields]
    return _Affine(*parts) if np.isfinite(parts).all() else None


def _absorb(first: Step, second: Step, source: str) -> bool:
    """Make `first` do the work of `second` too, if it can. `source` is the argument that joins them."""
    dst = second.outputs.get("dst")
    if list(first.outputs) != ["dst"] or not dst or dst.desc != first.outputs["dst"].desc or not dst.dtype.is_float:
        return False
    if isinstance(first.action, Convolution | Deconvolution | InnerProduct):
        return _fold(first, _affine(second, source)) or _add_post_op(first, second, source)
    varying = next((name for name, value in first.inputs.items() if not value.tensor), "")
    own, following = _affine(first, varying) if varying else None, _affine(second, source)
    is_relu = isinstance(second.action, Eltwise) and (second.action.algorithm, second.action.alpha) == ("relu", 0)
    if not own or not (is_relu or following):
        return False
    both = own.then(following) if following else own
    parameters = {"variance": np.ones_like(both.mean), **both._asdict()}
    first.inputs = {"src": first.inputs[varying], **{name: _floats(each) for name, each in parameters.items()}}
    first.action = BatchNorm(dst.desc, 0.0, use_global_stats=True, use_scale_shift=True, fuse_bn_relu=is_relu)
    return True


def _fold(step: Step, affine: _Affine | None) -> bool:
    problem: Any = step.action
    weights, bias = step.inputs["weights"], step.inputs.get("bias")
    if not affine or problem.post_ops or weights.dtype is not DataType.f32 or not weights.tensor:
        return False
    if bias and not bias.tensor:
        return False
    if (affine.scale != 1).any():
        groups, (narrow, wide, *_) = problem.groups, problem._weights_shape
        scale = affine.scale.reshape((groups, 1, wide, 1) if problem._transposed else (groups, -1, 1, 1))
        scaled = weights.array.reshape(groups, narrow // groups, wide, -1) * scale.astype(np.float32)
        step.inputs["weights"] = _floats(scaled.reshape(weights.shape))
    before = bias.array.astype(np.float64) if bias else 0
    step.inputs["bias"] = _floats((before - affine.mean) * affine.scale + affine.shift)
    step.action = replace(problem, bias=step.inputs["bias"].desc)
    return True


def _add_post_op(step: Step, second: Step, source: str) -> bool:
    problem: Any = step.action
    then, others = second.action, [value for name, value in second.inputs.items() if name != source]
    is_addition = isinstance(then, Broadcast) and then.algorithm == "add"
    scales = dict(zip(("src0", "src1"), then.scales or (), strict=False)) if isinstance(then, Sum) else {}
    post_op: post.PostOp
    if isinstance(then, Eltwise):
        post_op = post.Eltwise(then.algorithm, then.alpha, then.beta)
    elif isinstance(then, PRelu) and source == "src":
        post_op = post.PRelu(others[0].desc)
    elif affine := _affine(second, source):
        others = [_floats(affine.scale), _floats(affine.shift - affine.mean * affine.scale)]
        post_op = post.ScaleShift(*(value.desc for value in others))
    elif (is_addition or scales.get(source) == 1) and [each.shape for each in others] == [second.inputs[source].shape]:
        post_op = post.Sum(others[0].desc, scales.get("src1" if source == "src0" else "src0", 1.0))
    else:
        return False
    if len(problem.post_ops) == post.MAX_POST_OPS:
        return False
    step.action = replace(problem, post_ops=(*problem.post_ops, post_op))
    names = list(post.named(step.action.post_ops))[-1][1]
    step.inputs |= zip(names.values(), others, strict=True)
    return True


def _shuffle(swap: Step, merge: Step, writer: dict[Value, Step]) -> bool:
    """Splitting the channels, swapping the two axes and merging them again is a shuffle, which keeps the layout."""
    if not (isinstance(swap.action, View) and swap.action.order == (0, 2, 1, 3, 4)):
        return False
    split = writer.get(grouped := swap.inputs["src"])
    if not split or not all(isinstance(step.action, View) and step.action.is_reshape for step in (split, merge)):
        return False
    x, (batch, groups, each, *plane) = split.inputs["src"], grouped.shape
    if not x.desc.size or not x.shape == merge.outputs["dst"].shape == (batch, groups * each, *plane):
        return False
    swap.label, swap.action, swap.inputs = "shuffle", Shuffle(x.desc, groups), {"src": x}
    return True
