"""Each drop-in against the Paddle layer that it replaces."""

import copy
import inspect
import pickle

import numpy as np
import paddle
import pytest
from harness import assert_close
from paddle.static import InputSpec

import adapter
from adapter.paddle import nn

pytestmark = pytest.mark.filterwarnings("ignore:When training")
FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
every_format = pytest.mark.parametrize(("rank", "layout"), [(r, each) for r, pair in FORMATS.items() for each in pair])
pool_formats = pytest.mark.parametrize(("rank", "layout"), [(1, "NCL"), (2, "NCHW"), (2, "NHWC"), (3, "NDHWC")])


def random(shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=tuple(shape)).astype(dtype)


def image(rank, layout="NCHW"):
    sizes = (8, 7, 6)[:rank]
    return (2, *sizes, 4) if layout.endswith("C") else (2, 4, *sizes)


def everything(layer, shape, dtype="float32", **options):
    """The results, gradients and state after a forward and a backward pass, by name."""
    x = paddle.to_tensor(random(shape, dtype=dtype), stop_gradient=False)
    results = layer(x, **options)
    y, *mask = results if isinstance(results, list | tuple) else [results]
    (y * paddle.to_tensor(random(y.shape, 1, dtype))).sum().backward()
    gradients = {f"{name}.grad": each.grad for name, each in layer.named_parameters() if each.grad is not None}
    return {"y": y, "x.grad": x.grad, **dict(zip(["mask"], mask, strict=False)), **gradients, **layer.state_dict()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, each in actual.items():
        assert each.dtype == expected[name].dtype, name
        assert_close(each.numpy(), expected[name].numpy(), tolerance=1e-4, label=name)


@pytest.fixture
def agree(capsys):
    def compare(name, shape, *arguments, kernels=True, training=None, call=None, **options):
        theirs, ours = (getattr(module, name)(*arguments, **options) for module in (paddle.nn, nn))
        for seed, each in enumerate(theirs.parameters()):
            each.set_value(np.abs(random(each.shape, seed)) + 0.5)
        assert ours.set_state_dict(theirs.state_dict()) == ([], [])
        if training is not None:
            ours.training = theirs.training = training
        with adapter.config(verbose=True):
            actual = everything(ours, shape, **call or {})
        assert_same(actual, everything(theirs, shape, **call or {}))
        log = capsys.readouterr().err
        assert ("forward_training" in log and "backward" in log) == kernels
        assert " ref;" not in log

    return compare


def paddings(rank, layout):
    uneven = [[1, 0], [0, 2], [2, 1]][:rank]
    whole = [[0, 0], *uneven, [0, 0]] if layout.endswith("C") else [[0, 0], [0, 0], *uneven]
    return [1, [1, 0, 2][:rank], [each for pair in uneven for each in pair], whole, "same", "VALID"]


@every_format
@pytest.mark.parametrize("kind", ["", "Transpose"])
def test_convolution_in_every_spelling_of_padding(kind, rank, layout, agree):
    for i, padding in enumerate(paddings(rank, layout)):
        options = {"stride": [2, 1, 3][:rank], "dilation": 2, "groups": 1 + i % 2, "bias_attr": None if i else False}
        agree(f"Conv{rank}D{kind}", image(rank, layout), 4, 6, 3, padding=padding, data_format=layout, **options)


@every_format
def test_padding_modes(rank, layout, agree):
    for mode in ("reflect", "replicate", "circular"):
        agree(f"Conv{rank}D", image(rank, layout), 4, 4, 3, padding=2, padding_mode=mode, groups=4, data_format=layout)


@every_format
def test_the_size_of_a_transposed_result(rank, layout, agree):
    case = (f"Conv{rank}DTranspose", image(rank, layout), 4, 2, 3, 3, 1)
    agree(*case, output_padding=2, data_format=layout)
    agree(*case, data_format=layout, call={"output_size": [24, 19, 17][:rank]})


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize("bias_attr", [None, False])
def test_linear(shape, bias_attr, agree):
    agree("Linear", shape, 5, 19, bias_attr=bias_attr)


@pool_formats
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_pooling_in_every_spelling_of_padding(kind, rank, layout, agree):
    options = {"data_format": layout} if rank > 1 else {}
    for padding in paddings(rank, layout):
        for ceil_mode in (False, True)[: 1 + (padding != "VALID")]:
            agree(f"{kind}Pool{rank}D", image(rank, layout), 4, 2, padding, ceil_mode=ceil_mode, **options)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_masks_and_divisors(rank, agree):
    agree(f"MaxPool{rank}D", image(rank), 3, 2, 1, return_mask=True, ceil_mode=True)
    agree(f"AdaptiveMaxPool{rank}D", image(rank), 3, return_mask=True)
    agree(f"AvgPool{rank}D", image(rank), 3, 2, 1, exclusive=False, ceil_mode=True)
    for exclusive in (True, False) if rank > 1 else ():
        agree(f"AvgPool{rank}D", image(rank), 3, None, 1, exclusive=exclusive, divisor_override=2.5)


def test_ceil_mode_keeps_a_window_that_starts_past_the_input():
    x = paddle.to_tensor(random((1, 2, 6, 7)))
    ours, theirs = (module.MaxPool2D(1, 2, ceil_mode=True)(x).numpy() for module in (nn, paddle.nn))
    assert ours.shape == theirs.shape == (1, 2, 4, 4)
    np.testing.assert_array_equal(ours[:, :, :3], theirs[:, :, :3])


@pool_formats
def test_adaptive_pooling(rank, layout, agree):
    for size in (1, 11, 3 if rank == 1 else [None, 3, 4][:rank]):
        agree(f"AdaptiveAvgPool{rank}D", image(rank, layout), size, **{"data_format": layout} if rank > 1 else {})
        agree(f"AdaptiveMaxPool{rank}D", image(rank), size)


@every_format
@pytest.mark.parametrize("size", [3, 4])
def test_local_response_norm(size, rank, layout, agree):
    agree("LocalResponseNorm", image(rank, layout), size, 2.0, 0.6, 1.5, layout)


@every_format
@pytest.mark.parametrize(("training", "frozen"), [(True, None), (True, False), (True, True), (False, None)])
def test_batch_norm(training, frozen, rank, layout, agree):
    for affine in (None, False):
        arguments = (4, 0.7, 0.01, affine, affine, layout, frozen)
        agree(f"BatchNorm{rank}D", image(rank, layout), *arguments, training=training)


@pytest.mark.parametrize("options", [{}, {"act": "relu"}, {"is_test": True}, {"use_global_stats": True}])
@pytest.mark.parametrize(("shape", "layout"), [((5, 4), "NCHW"), ((2, 4, 3, 5), "NCHW"), ((2, 3, 5, 4), "NHWC")])
def test_the_older_batch_norm(shape, layout, options, agree):
    agree("BatchNorm", shape, 4, momentum=0.6, data_layout=layout, **options)


@pytest.mark.parametrize(("absent", "trained"), [("weight_attr", "bias.grad"), ("bias_attr", "weight.grad")])
def test_a_batch_norm_with_one_parameter_trains_it(absent, trained):
    """Paddle's kernel gives it no gradient, so the oracle has both."""
    actual = everything(nn.BatchNorm2D(4, **{absent: False}), image(2))
    expected = everything(paddle.nn.BatchNorm2D(4), image(2))
    assert trained in actual
    assert_same(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("AvgPool2D", (1, 2, 4, 4), {"kernel_size": 5, "stride": 3}),
        ("AvgPool2D", image(2), {"kernel_size": 3, "stride": 2, "padding": "SAME", "exclusive": False}),
        ("MaxPool2D", image(2), {"kernel_size": 3, "stride": 1, "padding": "SAME", "return_mask": True}),
        ("MaxPool1D", image(1), {"kernel_size": 2, "padding": 2}),
        ("BatchNorm1D", (1, 4), {"num_features": 4}),
        ("BatchNorm2D", image(2), {"num_features": 4, "use_global_stats": False, "training": False}),
    ],
)
def test_paddle_runs_what_it_has_its_own_rule_for(name, shape, options, agree):
    agree(name, shape, kernels=False, **options)


@pytest.mark.parametrize(
    ("layer", "shape", "options", "cause"),
    [
        (nn.Conv2D(3, 4, 3), image(2), {}, "take 3 channels, not 4"),
        (nn.Conv2D(4, 4, 9), image(2), {}, "larger than the input"),
        (nn.Conv2D(4, 4, 3, stride=0), image(2), {}, "stride must be"),
        (nn.Conv2D(4, 4, 3), image(1), {}, "4-D or 5-D"),
        (nn.Conv2DTranspose(4, 4, 3, 2), image(2), {"output_size": [19, 15]}, r"at least \[17, 15\]"),
        (nn.Conv1DTranspose(4, 4, 3, 2, output_padding=1), image(1), {"output_size": 18}, "either"),
        (nn.Linear(5, 4), (10, 4), {}, "must be equal"),
        (nn.MaxPool2D(2, 0), image(2), {}, "stride must be"),
        (nn.MaxPool2D(2, data_format="HWCN"), image(2), {}, "data_format"),
        (nn.AdaptiveAvgPool2D(0), image(2), {}, "output_size must be"),
        (nn.BatchNorm2D(3), image(2), {}, "has 3 channels"),
        (nn.BatchNorm2D(3, use_global_stats=True), image(2), {}, "needs shape"),
        (nn.BatchNorm2D(4), image(1), {}, "expected 4D"),
        (nn.LocalResponseNorm(0), image(2), {}, "size must be"),
    ],
)
def test_bad_input(layer, shape, options, cause):
    with pytest.raises(ValueError, match=cause):
        layer(paddle.ones(shape), **options)


def network():
    layers = paddle.nn
    return layers.Sequential(
        layers.Conv2D(4, 6, 3, bias_attr=False),
        layers.BatchNorm2D(6),
        layers.Sequential(layers.MaxPool2D(2), layers.Conv2DTranspose(6, 3, 2), layers.AdaptiveAvgPool2D(2)),
        layers.Flatten(),
        layers.Linear(12, 5),
    )


def twins():
    theirs = network()
    return nn.swap(copy.deepcopy(theirs)), theirs


def test_float64_stays_in_paddle():
    ours, theirs = (everything(each.to(dtype="float64"), image(2), "float64") for each in twins())
    assert_same(ours, theirs)
    np.testing.assert_array_equal(ours["y"].numpy(), theirs["y"].numpy())


def test_autocast_stays_in_paddle(agree, monkeypatch):
    monkeypatch.setattr(paddle, "is_autocast_enabled", lambda: True)  # a build for the CPU never turns it on
    agree("Conv2D", image(2), 4, 2, 3, kernels=False)


def test_an_empty_batch():
    assert nn.Conv2D(4, 2, 3)(paddle.zeros([0, 4, 5, 5])).shape == [0, 2, 3, 3]


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(full_graph):
    ours, theirs = twins()
    assert_same(everything(paddle.jit.to_static(ours, full_graph=full_graph), image(2)), everything(theirs, image(2)))


@pytest.mark.parametrize("make", [network, lambda: paddle.nn.Conv2D(4, 2, 3)])
def test_an_export_holds_only_paddles_operators(make, tmp_path):
    model, x = nn.swap(make()).eval(), paddle.to_tensor(random(image(2)))
    expected = model(x).numpy()
    paddle.jit.save(model, str(tmp_path / "net"), [InputSpec([None, *image(2)[1:]])])
    assert_close(paddle.jit.load(str(tmp_path / "net"))(x).numpy(), expected)


def test_the_signatures_are_paddles():
    for name in set(nn.__all__) - {"swap"}:
        ours, theirs = getattr(nn, name), getattr(paddle.nn, name)
        assert issubclass(ours, theirs) and ours.__init__ is theirs.__init__
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    layer, x = nn.Conv2D(4, 2, 3), paddle.to_tensor(random(image(2)))
    assert layer(x).tolist() == layer(x=x).tolist() == layer(input=x).tolist()


def test_swap_keeps_parameters_hooks_and_the_optimizer():
    class Own(paddle.nn.Linear): ...

    model, calls = network().append(Own(5, 2)), []
    optimizer, before = paddle.optimizer.SGD(0.1, model.parameters()), model[0].weight.numpy()
    model[0].register_forward_post_hook(lambda layer, x, y: calls.append(type(layer)))
    assert nn.swap(nn.swap(model)) is model
    assert [type(each) for each in model[2]] == [nn.MaxPool2D, nn.Conv2DTranspose, nn.AdaptiveAvgPool2D]
    everything(model, image(2))
    optimizer.step()
    assert calls == [nn.Conv2D] and type(model[-1]) is Own
    assert (model[0].weight.numpy() != before).all()
    with pytest.raises(adapter.InvalidArgument, match="not OrderedDict"):
        nn.swap(model.state_dict())


def test_weight_norm():
    ours, theirs = twins()
    for model in (ours, theirs):
        paddle.nn.utils.weight_norm(model[-1])
    assert_same(everything(ours, image(2)), everything(theirs, image(2)))


def test_a_linear_result_may_be_changed_in_place():
    ours, theirs = twins()
    for model in (ours, theirs):
        model[-1].register_forward_post_hook(lambda layer, x, y: paddle.nn.functional.relu_(y))
    assert_same(everything(ours, image(2)), everything(theirs, image(2)))


def test_a_swapped_model_pickles():
    ours, theirs = twins()
    clone = pickle.loads(pickle.dumps(ours))
    assert type(clone[0]) is nn.Conv2D
    x = paddle.to_tensor(random(image(2)))
    assert_close(clone(x).numpy(), theirs(x).numpy())
