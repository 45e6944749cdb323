"""The pointwise, normalising, moving and recurrent primitives against PyTorch, Paddle and finite differences."""

import numpy as np
import paddle
import pytest
import torch
from test_against_frameworks import FUNCTIONAL, both_frameworks, leaf, reference_and_kernels
from test_convolution_oracles import agree, agrees_with_finite_differences, channels_last, forward_agrees, normal

from adapter import ops
from adapter.primitives.algorithms import DEFAULTS

pytestmark = reference_and_kernels
SHAPES = [(7, 35), (3, 5, 19), (2, 17, 5, 6), (2, 3, 4, 3, 5)]
every_rank = pytest.mark.parametrize("shape", SHAPES, ids=str)
ELTWISE = [
    ("relu", (), lambda F, x: F.relu(x)),
    ("relu", (0.2,), lambda F, x: F.leaky_relu(x, 0.2)),
    ("tanh", (), lambda F, x: x.tanh()),
    ("elu", (), lambda F, x: F.elu(x)),
    ("elu", (0.3,), lambda F, x: F.elu(x, 0.3)),
    ("square", (), lambda F, x: x.square()),
    ("abs", (), lambda F, x: x.abs()),
    ("sqrt", (), lambda F, x: x.sqrt()),
    ("linear", (-2.0, 3.0), lambda F, x: 3 - 2 * x),
    ("bounded_relu", (6.0,), lambda F, x: F.relu6(x)),
    ("soft_relu", (), lambda F, x: F.softplus(x)),
    ("logistic", (), lambda F, x: F.sigmoid(x)),
    ("clamp", (-1.0, 2.0), lambda F, x: F.hardtanh(x, -1.0, 2.0)),
    ("exp", (), lambda F, x: x.exp()),
    ("not", (), lambda F, x: 0 * x + (x == 0).to(x.dtype)),
    ("hardswish", (), lambda F, x: F.hardswish(x)),
    ("hardsigmoid", (), lambda F, x: F.hardsigmoid(x)),
    ("swish", (), lambda F, x: F.silu(x)),
    ("swish", (1.7,), lambda F, x: x * F.sigmoid(1.7 * x)),
    ("gelu", (), lambda F, x: F.gelu(x)),
]
assert {name for name, *_ in ELTWISE} == set(DEFAULTS)


def by_channel(vector, x):
    return vector.reshape([-1] + [1] * (x.ndim - 2))


@both_frameworks
@pytest.mark.parametrize(("name", "parameters", "theirs"), ELTWISE)
def test_eltwise(name, parameters, theirs, framework, impl):
    x = 3 * normal((2, 5, 7, 3))[0]
    x = {"sqrt": np.abs(x), "not": np.round(x), "exp": x / 3}.get(name, x)
    agree(framework, impl, lambda x: ops.eltwise(x, name, *parameters), lambda x: theirs(FUNCTIONAL[framework], x), [x])


@both_frameworks
@every_rank
def test_scale_shift(shape, framework, impl):
    arrays = normal(shape, shape[1:2], shape[1:2])
    agree(framework, impl, ops.scale_shift, lambda x, a, b: x * by_channel(a, x) + by_channel(b, x), arrays)


@both_frameworks
@every_rank
@pytest.mark.parametrize("shared", [False, True])
def test_prelu(shape, shared, framework, impl):
    ours = channels_last(ops.prelu) if len(shape) == 4 else ops.prelu
    agree(framework, impl, ours, FUNCTIONAL[framework].prelu, normal(shape, (1,) if shared else shape[1:2]))


@both_frameworks
@every_rank
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(shape, axis, framework, impl):
    arrays = [3 * normal(shape)[0] + 100]  # exp overflows unless the largest is subtracted
    agree(framework, impl, lambda x: ops.softmax(x, axis), lambda x: FUNCTIONAL[framework].softmax(x, axis), arrays)


@both_frameworks
@every_rank
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_batch_norm(shape, given, relu, framework, impl):
    x, scale, shift, mean, deviation = normal(shape, *[shape[1:2]] * 4)
    statistics, F = [leaf(framework, each).detach() for each in (mean, deviation**2)], FUNCTIONAL[framework]

    def ours(x, *affine):
        function = channels_last(ops.batch_norm) if len(shape) == 4 and relu else ops.batch_norm
        return function(x, *(statistics if given else (None, None)), *affine, epsilon=0.01, relu=relu)

    def theirs(x, *affine):
        y = F.batch_norm(x, *statistics, *affine, not given, 0.5, 0.01)
        return F.relu(y) if relu else y

    agree(framework, impl, ours, theirs, [x + 3, scale, shift])


@both_frameworks
@every_rank
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat(shape, axis, framework, impl):
    shapes = [[size if i == axis % len(shape) else each for i, each in enumerate(shape)] for size in (3, 17, 1)]
    agree(framework, impl, lambda *xs: ops.concat(xs, axis), lambda *xs: framework.concat(xs, axis), normal(*shapes))


@both_frameworks
@every_rank
def test_sum_with_a_source_given_twice(shape, framework, impl):
    def ours(a, b):
        return ops.sum([a, b, a], [2, -0.5, 1])

    agree(framework, impl, ours, lambda a, b: 3 * a - 0.5 * b, normal(shape, shape))


@both_frameworks
@pytest.mark.parametrize("name", ["add", "multiply"])
@pytest.mark.parametrize("other", [(2, 17, 1, 6), (2, 17, 1, 1), (1, 1, 5, 1), (6,), (3, 1, 1, 5, 6)], ids=str)
def test_broadcast(name, other, framework, impl):
    agree(framework, impl, getattr(ops, name), getattr(framework, name), normal((2, 17, 1, 6), other))


@both_frameworks
@pytest.mark.parametrize(("channels", "groups"), [(6, 2), (6, 3), (51, 3)])
@pytest.mark.parametrize("function", [ops.shuffle, channels_last(ops.shuffle)])
def test_shuffle(function, channels, groups, framework, impl):
    def through(function):
        return lambda x: function(x, groups)

    theirs = through(FUNCTIONAL[framework].channel_shuffle)
    agree(framework, impl, through(function), theirs, normal((2, channels, 3, 5)))


def regions(low, high):
    """Six in the first image, then six in the second."""
    corners = np.sort(np.random.default_rng(0).uniform(low, high, (12, 2, 2)), 1).reshape(12, 4)
    return np.column_stack([np.arange(12) // 6, corners]).astype(np.float32)


@pytest.mark.parametrize(("size", "scale"), [((1, 1), 1.0), ((3, 2), 0.5), ((7, 7), 0.25)])
def test_roi_max(size, scale, impl):
    def theirs(x, rois):
        return paddle.vision.ops.roi_pool(x, rois[:, 1:], paddle.to_tensor([6, 6], "int32"), size, scale)

    arrays = [*normal((2, 19, 12, 15)), regions(-4 / scale, 19 / scale)]
    forward_agrees(paddle, impl, lambda x, rois: ops.roi_pool(x, rois, size, scale), theirs, arrays)


@pytest.mark.parametrize("size", [(1, 1), (3, 5)])
def test_roi_bilinear(size, impl):
    def theirs(x, rois):
        ys, xs = (torch.linspace(0, 1, count) if count > 1 else torch.tensor([0.5]) for count in size)
        fractions = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
        grid = 2 * torch.lerp(rois[:, None, None, 1:3], rois[:, None, None, 3:], fractions) - 1
        inside = (grid.abs() <= 1).all(-1)[:, None]
        return FUNCTIONAL[torch].grid_sample(x[rois[:, 0].long()], grid, align_corners=True) * inside

    arrays = [*normal((2, 19, 12, 15)), regions(-0.2, 1.2)]
    forward_agrees(torch, impl, lambda x, rois: ops.roi_pool(x, rois, size, algorithm="bilinear"), theirs, arrays)


CELLS = {  # our options, and where each of our gates is among the frameworks'
    "lstm": ({"cell": "lstm"}, [0, 1, 2, 3]),
    "gru": ({"cell": "lbr_gru"}, [1, 0, 2]),
    "rnn_tanh": ({"cell": "vanilla"}, [0]),
    "rnn_relu": ({"cell": "vanilla", "activation": "relu"}, [0]),
}


def their_stack(framework, name, x, states, layers):
    """One direction. Each layer is its (weights, recurrent weights, bias, recurrent bias)."""
    flat, first = [each for layer in layers for each in layer], states if name == "lstm" else states[0]
    if framework is torch:
        y, *last = getattr(torch, name)(x, first, flat, True, len(layers), 0.0, True, False, False)
        return y, torch.stack(last, 1)
    kind = getattr(paddle.nn, name.upper(), paddle.nn.SimpleRNN)
    options = {"activation": name[4:]} if kind is paddle.nn.SimpleRNN else {}
    network = kind(x.shape[2], states[0].shape[2], len(layers), time_major=True, **options)
    network._all_weights = [each for part in (slice(2), slice(2, 4)) for layer in layers for each in layer[part]]
    y, last = network(x, first)
    return y, paddle.stack(last if name == "lstm" else [last], 1)


@both_frameworks
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(("direction", "layers"), [("forward", 3), ("reverse", 1), ("concat", 1), ("sum", 2)])
def test_rnn(name, direction, layers, framework, impl):
    (options, order), steps, batch, hidden = CELLS[name], 4, 3, 18
    flips = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    stack, inputs, gates = (layers, len(flips)), hidden if layers > 1 else 7, len(order)
    shapes = (inputs, gates, hidden), (hidden, gates, hidden), (gates + (name == "gru"), hidden)
    x, *rest = normal(
        (steps, batch, inputs), *(stack + each for each in (*shapes, (1 + (name == "lstm"), batch, hidden)))
    )

    def joined(y, state):
        return framework.concat([y.flatten(), state.flatten()])

    def parameters(w, u, b):
        def matrix(each):
            return framework.concat([each[:, gate].T for gate in order])

        recurrent = framework.concat([0 * b[0], 0 * b[0], b[3]]) if name == "gru" else 0 * b.flatten()
        return matrix(w), matrix(u), framework.concat([b[gate] for gate in order]), recurrent

    def theirs(x, w, u, b, state):
        ys, finals = [], []
        for d, flip in enumerate(flips):
            each = [parameters(w[i, d], u[i, d], b[i, d]) for i in range(layers)]
            y, final = their_stack(framework, name, x.flip([0]) if flip else x, state[:, d].unbind(1), each)
            ys.append(y.flip([0]) if flip else y)
            finals.append(final)
        return joined(ys[0] + ys[1] if direction == "sum" else framework.concat(ys, 2), framework.stack(finals, 1))

    arrays = [x, *(0.3 * each for each in rest)]
    agree(framework, impl, lambda *xs: joined(*ops.rnn(*xs, direction=direction, **options)), theirs, arrays)


@pytest.mark.parametrize(("direction", "layers"), [("forward", 1), ("concat", 2), ("sum", 1)])
@pytest.mark.parametrize(
    ("gates", "options"), [(3, {"cell": "gru"}), (1, {"cell": "vanilla", "activation": "logistic"})]
)
def test_cells_that_no_framework_has_by_finite_differences(gates, options, direction, layers, impl):
    def ours(*xs):
        return torch.cat([each.flatten() for each in ops.rnn(*xs, direction=direction, **options)])

    stack = (layers, 1 if direction == "forward" else 2)
    arrays = normal((4, 2, 5), *(stack + each for each in ((5, gates, 5), (5, gates, 5), (gates, 5), (1, 2, 5))))
    agrees_with_finite_differences(impl, ours, [0.5 * each for each in arrays], 3e-3)


def test_a_gru_resets_the_state_before_the_product(impl):
    def theirs(xs, w, u, b, state):
        h, u, ys = state[0, 0, 0], u[0, 0], []
        for x in torch.einsum("tni,igo->tgno", xs, w[0, 0]) + b[0, 0, :, None]:
            update, reset = ((x[gate] + h @ u[:, gate]).sigmoid() for gate in (0, 1))
            h = update * h + (1 - update) * (x[2] + (reset * h) @ u[:, 2]).tanh()
            ys.append(h)
        return torch.stack(ys)

    arrays = normal((4, 3, 7), (1, 1, 7, 3, 18), (1, 1, 18, 3, 18), (1, 1, 3, 18), (1, 1, 1, 3, 18))
    agree(torch, impl, lambda *xs: ops.rnn(*xs, cell="gru")[0], theirs, [0.4 * each for each in arrays])


def test_a_chain_by_finite_differences(impl):
    def ours(x, scale, shift):
        y = ops.eltwise(ops.batch_norm(x, scale=scale, shift=shift), "gelu")
        return ops.softmax(ops.shuffle(ops.concat([ops.multiply(x, y), ops.scale_shift(y, shift, scale)]), 2, 3), 2)

    agrees_with_finite_differences(impl, ours, normal((2, 3, 4, 6), (3,), (3,)), 3e-3)


def test_bits_carry_no_gradient(impl):
    assert ops.binarize(torch.ones(1, 2, 3, requires_grad=True), 0).dtype == "bin"
