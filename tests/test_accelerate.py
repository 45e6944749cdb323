import copy
import pickle
import threading

import gpu
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from harness import assert_close
from paddle import nn
from paddle.utils import flatten

import adapter
from adapter import EngineUnavailable, InvalidArgument
from adapter.paddle import accelerate


@pytest.fixture(autouse=True)
def _seed():
    paddle.seed(0)


def trained(model):
    """Fresh batch norms do nothing, and fresh biases are zero, which would hide a wrong fold."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            low = -0.2 if name.endswith(("bias", "_mean")) else 0.8
            tensor.set_value(paddle.uniform(tensor.shape, min=low, max=low + 0.4).astype(tensor.dtype))
    model.eval()
    return model


def same(fast, model, *args, tolerance=2e-4, **kwargs):
    actual = flatten(fast(*args, **kwargs))
    with paddle.no_grad():
        expected = flatten(model(*args, **kwargs))
    for a, b in zip(actual, expected, strict=True):
        assert isinstance(a, paddle.Tensor) and a.dtype == b.dtype
        assert_close(a.astype("float64").numpy(), b.astype("float64").numpy(), tolerance=tolerance, label=fast.report())
    return fast.report()


def is_one_graph(report):
    return "Paddle" not in report and " ref " not in report


class Around(nn.Layer):
    """A function of the model itself and its arguments."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Conv2D(4, 8, 3, padding=1), nn.Conv2D(8, 8, 1), function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def small():
    layers = (nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Conv2D(16, 16, 3), nn.ReLU())
    return trained(nn.Sequential(*layers, nn.AdaptiveAvgPool2D(2), nn.Flatten(), nn.Linear(64, 10)))


FAMILIES = {
    "LeNet": (28, {}),
    "alexnet": (64, {"num_classes": 0}),
    "densenet121": (32, {}),
    "googlenet": (224, {}),
    "inception_v3": (80, {}),
    "mobilenet_v1": (33, {"scale": 0.25}),
    "mobilenet_v2": (40, {"scale": 0.5}),
    "mobilenet_v3_small": (48, {}),
    "resnet18": (37, {}),
    "resnext50_32x4d": (32, {}),
    "shufflenet_v2_swish": (32, {}),
    "squeezenet1_1": (64, {}),
    "vgg11": (32, {"num_classes": 0, "batch_norm": True}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_paddle_vision_is_one_graph(name):
    size, options = FAMILIES[name]
    model = trained(getattr(paddle.vision.models, name)(**options))
    x = paddle.randn([1 + (size < 40), 1 if name == "LeNet" else 3, size, size])
    assert is_one_graph(same(accelerate(model), model, x))


LAYERS = [
    (lambda: nn.Conv1D(4, 6, 3, stride=2, padding=1), (2, 4, 9)),
    (lambda: nn.Conv2D(4, 6, 3, padding=[0, 1, 2, 1], dilation=2, groups=2), (2, 4, 9, 8)),
    (lambda: nn.Conv2D(4, 6, 3, stride=2, padding="SAME", dilation=2), (2, 4, 9, 8)),
    (lambda: nn.Conv2D(4, 8, 3, groups=4, data_format="NHWC"), (2, 9, 8, 4)),
    (lambda: nn.Conv3D(4, 6, 2, padding=[1, 0, 1]), (2, 4, 3, 4, 5)),
    (lambda: nn.Conv2DTranspose(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2), (2, 4, 5, 4)),
    (lambda: nn.Conv3DTranspose(4, 2, 2, stride=2), (1, 4, 2, 3, 2)),
    (lambda: nn.Linear(5, 7), (2, 3, 5)),
    (lambda: nn.BatchNorm1D(4), (3, 4)),
    (lambda: nn.BatchNorm2D(4, data_format="NHWC"), (2, 3, 5, 4)),
    (lambda: nn.MaxPool2D(3, 2, ceil_mode=True), (1, 3, 8, 6)),
    (lambda: nn.AvgPool2D(3, 2, 1, exclusive=False, ceil_mode=True), (1, 3, 8, 6)),
    (lambda: nn.AvgPool2D(3, 2, "SAME", data_format="NHWC"), (1, 8, 6, 3)),
    (lambda: nn.AvgPool3D(2), (1, 3, 4, 4, 4)),
    (lambda: nn.AdaptiveAvgPool2D((3, 2)), (1, 3, 8, 7)),
    (lambda: nn.PReLU(3), (2, 3, 4, 4)),
    (lambda: nn.Softmax(1), (2, 3, 4)),
    (lambda: nn.ChannelShuffle(3), (2, 6, 2, 2)),
    (lambda: nn.Dropout(0.3, mode="downscale_in_infer"), (2, 6)),
    *((kind, (3, 50)) for kind in (nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.Sigmoid, nn.Tanh, nn.Silu)),
    *((kind, (3, 50)) for kind in (nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh)),
]


@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_layers_keep_paddles_conventions(make, shape):
    model = trained(make())
    assert is_one_graph(same(accelerate(model), model, 4 * paddle.randn(shape)))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: paddle.clip(2 * m.first(x) - 1, -1, 2) - m.first(x).mean([2, 3], keepdim=True),
        lambda m, x: paddle.add_n([*paddle.split(m.first(x), 2, axis=1), x])[:, 1, 2:-1],
        lambda m, x: {"a": m.first(x), "b": [x, m.second(m.first(x)).abs().sqrt().exp().square()]},
    ],
)
def test_functions_between_layers(function):
    model = trained(Around(function))
    assert is_one_graph(same(accelerate(model), model, paddle.randn([2, 4, 6, 5])))


def hooked(m, x):
    return m.second(m.first(x))


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.first(x)


def through_a_view(m, x):
    y = m.first(x)
    y[:, :2].scale_(0.0)
    return m.second(y)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: m.second(F.interpolate(m.first(x), scale_factor=2)), "nearest_interp: no primitive does it"),
        (lambda m, x: m.second(F.gelu(m.first(x), approximate=True)), "gelu: it is the tanh approximation"),
        (lambda m, x: m.second(F.local_response_norm(m.first(x), 3)), "in Paddle"),
        (lambda m, x: m.first(x) + paddle.ones([8, 1, 1]) * paddle.arange(5, dtype="float32"), "1 primitives|2 prim"),
        (lambda m, x: (m.first(x).argmax(1), m.first(x) > 0, paddle.topk(m.first(x), 2)), "argmax: no primitive"),
        (lambda m, x: m.first(x) * paddle.masked_select(x, x > 0).sum(), "masked_select"),
        (lambda m, x: paddle.masked_select(y := m.first(x), y > 1), "stays in Paddle: the shape of its result depends"),
        (
            lambda m, x: m.first(x) if x.sum() > 0 else m.second(m.first(x)),
            "Around stays in Paddle: it cannot be traced",
        ),
        (lambda m, x: m.first(x) * float(x.numpy().max()), "Around stays in Paddle: it cannot be traced"),
        (
            lambda m, x: F.max_pool2d(m.first(x), 1, 2, ceil_mode=True)[:, :, :3],
            "pool2d: Paddle gives it another shape",
        ),
        (lambda m, x: F.avg_pool2d(m.first(x).astype("float64"), 2), "pool2d: it works on"),
        (lambda m, x: m.first(x) + paddle.to_tensor(np.ones((8, 1, 1), "f")), "1 primitives"),
        (counting, "its forward changes its attributes"),
        (through_a_view, "Around stays in Paddle"),
    ],
)
def test_what_stays_in_paddle_is_right_and_explained(function, reason):
    model = trained(Around(function))
    fast = accelerate(model)
    for sign in (1, -1):
        report = same(fast, model, paddle.randn([2, 4, 6, 5]) + sign)
    assert any(each in report for each in reason.split("|")) and "convolution direct" in report, report


def test_randomness_is_not_frozen():
    fast = accelerate(Around(lambda m, x: m.first(x) + paddle.randint(0, 99, [5]).astype("float32")))
    x = paddle.zeros([1, 4, 5, 5])
    assert len({fast(x).numpy().tobytes() for _ in range(3)}) == 3


def test_hooks_see_real_tensors_once_a_call():
    model, seen = Around(hooked), []
    model.first.register_forward_post_hook(lambda layer, args, result: seen.append(result.numpy().shape))
    fast = accelerate(model)
    fast(paddle.ones([1, 4, 5, 5]))
    assert seen == [(1, 8, 5, 5)] and "first has hooks" in fast.report() and "second:" in fast.report()


def test_integer_inputs_and_plain_arguments():
    class Text(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embedding, self.encoder = nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32)

        def forward(self, ids, *, gain=1.0):
            return self.encoder(self.embedding(ids)) * gain

    model = trained(Text())
    fast = accelerate(model)
    for gain in (2.0, 3.0):
        assert "innerproduct" in same(fast, model, paddle.randint(0, 20, [2, 7]), gain=gain)


def test_any_batch_size_and_strides():
    model = small()
    fast = accelerate(model)
    for batch, size in [(1, 9), (3, 12), *((2, size) for size in range(6, 15)), (1, 9)]:
        same(fast, model, paddle.randn([batch, size, size + 1, 3]).transpose([0, 3, 1, 2]))
    assert len(fast._forwards[0].known) == 8


def test_the_model_is_left_alone_and_results_are_those_of_evaluation():
    model, x = small(), paddle.randn([2, 3, 9, 9])
    expected = model(x).numpy()
    model.train()
    fast = accelerate(model)
    fast.train()
    assert_close(fast(x).numpy(), expected)
    assert fast(x).stop_gradient and all(layer.training for layer in model.sublayers())
    assert list(fast.state_dict()) == list(model.state_dict())


def step(fast, model):
    model(paddle.randn([2, 3, 9, 9])).sum().backward()
    paddle.optimizer.SGD(0.05, parameters=model.parameters()).step()


def one_value(fast, model):
    state = {name: each.numpy() for name, each in model.state_dict().items()}
    state["7.weight"][1, 1] = 9
    fast.set_state_dict(state)


def by_index(fast, model):
    with paddle.no_grad():
        model[7].weight[1, 1] = 9


@pytest.mark.parametrize(
    "change",
    [
        lambda fast, model: fast.set_state_dict(small().state_dict()),
        lambda fast, model: model.set_state_dict(small().state_dict()),
        lambda fast, model: nn.Sequential(fast).set_state_dict(nn.Sequential(small()).state_dict()),
        step,
        one_value,
        by_index,
    ],
)
@pytest.mark.parametrize("is_int8", [False, True])
def test_new_weights_take_effect(change, is_int8):
    model, x = small(), paddle.randn([2, 3, 9, 9])
    fast = accelerate(model, calibration=[x] if is_int8 else None)
    before = fast(x).numpy()
    change(fast, model)
    same(fast, accelerate(model, calibration=[x]) if is_int8 else model, x)
    assert np.abs(fast(x).numpy() - before).max() > 0.01 * np.abs(before).max()


@pytest.mark.parametrize("dtype", ["float64", "int64", "bool"])
@pytest.mark.parametrize("size", [1, 5])
def test_a_new_buffer_of_a_type_that_we_lack_takes_effect(dtype, size):
    class Scaled(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", paddle.zeros([size], dtype))

        def forward(self, x):
            return x * self.factor.astype("float32")

    model, x = Scaled(), paddle.ones([2, 5])
    fast = accelerate(model)
    assert not fast(x).numpy().any()
    model.set_state_dict({"factor": paddle.ones([size], dtype)})
    np.testing.assert_array_equal(fast(x).numpy(), x.numpy())


def test_int8_serves_sizes_that_calibration_did_not_see():
    model = small()
    fast = accelerate(model, calibration=[paddle.randn([4, 3, 12, 12]), (np.random.randn(2, 3, 9, 9).astype("f"),)])
    assert "u8:nhwc" in same(fast, model, paddle.randn([1, 3, 10, 14]), tolerance=0.04)


def test_copies_and_threads():
    model, x, found = small(), paddle.randn([2, 3, 9, 9]), []
    fast = accelerate(paddle.jit.to_static(copy.deepcopy(model), full_graph=True))
    assert is_one_graph(same(fast, model, x))
    same(copy.deepcopy(fast), model, x)
    same(pickle.loads(pickle.dumps(fast)), model, x)
    inputs = [paddle.randn([1, 3, 8 + i, 9]) for i in range(4)]
    threads = [threading.Thread(target=lambda x=x: found.append((x, fast(x)))) for x in inputs]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(found) == 4
    for x, y in found:
        assert_close(y.numpy(), model(x).numpy(), tolerance=2e-4)


def test_bad_input_is_named():
    with pytest.raises(InvalidArgument, match=r"takes a paddle\.nn\.Layer, not function"):
        accelerate(small)
    with pytest.raises((InvalidArgument, EngineUnavailable), match="engine"):
        accelerate(small(), engine="cuda:99")
    for calibration, message in [([], "1 to 256"), (paddle.ones([1, 3, 9, 9]), "a list of input batches")]:
        with pytest.raises(InvalidArgument, match=message):
            accelerate(small(), calibration=calibration)
    with pytest.raises(InvalidArgument, match="not finite on a calibration batch"):
        accelerate(small(), calibration=[paddle.full([1, 3, 9, 9], np.nan)])
    fast = adapter.paddle.accelerate(model := small())
    with pytest.raises(ValueError, match="channel"):
        fast(paddle.ones([1, 5, 9, 9]))
    assert is_one_graph(same(fast, model, paddle.ones([1, 3, 9, 9])))


@pytest.mark.skipif(not gpu.IS_PRESENT, reason="there is neither a GPU nor an emulator")
@pytest.mark.parametrize("is_int8", [False, True])
def test_on_the_cuda_engine(is_int8):
    model, x = small(), paddle.randn([2, 3, 9, 9])
    fast = accelerate(model, calibration=[x] if is_int8 else None, engine="cuda")
    report = same(fast, model, x, tolerance=0.04 if is_int8 else 2e-4)
    assert "gemm:cuda" in report and ("u8" in report) == is_int8


def test_recurrent_and_exported_models(tmp_path):
    model = trained(nn.Sequential(nn.Linear(4, 6), nn.LSTM(6, 5)))
    assert "innerproduct" in same(accelerate(model), model, paddle.randn([2, 3, 4]))
    paddle.jit.save(small(), f"{tmp_path}/net", input_spec=[paddle.static.InputSpec([None, 3, 9, 9])])
    loaded = trained(paddle.jit.load(f"{tmp_path}/net"))
    assert "stays in Paddle" in same(accelerate(loaded), loaded, paddle.randn([2, 3, 9, 9]))
