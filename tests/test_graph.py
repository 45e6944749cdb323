import threading

import gpu
import numpy as np
import pytest
from harness import assert_close
from hypothesis import given
from hypothesis import strategies as st

import adapter
from adapter import InvalidArgument, MemoryDesc, ops
from adapter.graph import Graph, Value


class Twin:
    """Builds a graph, and works out each value on the reference as it goes."""

    def __init__(self, shape, seed=0):
        self.graph, self.rng, self.expected = Graph(), np.random.default_rng(seed), {}
        self.x = self.graph.input("x", shape, "f32")
        self.expected[self.x] = self.random(*shape)

    def random(self, *shape):
        return self.rng.normal(size=shape).astype("f")

    def constant(self, array):
        self.expected[value := self.graph.constant(array)] = array
        return value

    def add(self, problem, **inputs):
        inputs = {name: each if isinstance(each, Value) else self.constant(each) for name, each in inputs.items()}
        result = self.graph.add(f"{type(problem).__name__}{len(self.expected)}", problem, **inputs)["dst"]
        arrays = {name: self.expected[value] for name, value in inputs.items()}
        self.expected[result] = adapter.primitive(problem, impl="ref")(**arrays)["dst"].numpy()
        return result

    def viewed(self, value, array):
        self.expected[value] = array
        return value

    def conv(self, x, outputs=None, kernel=3, groups=1, kind=adapter.Convolution):
        inputs, outputs = x.shape[1], outputs or x.shape[1]
        sides = (outputs, inputs // groups) if kind is adapter.Convolution else (inputs, outputs // groups)
        weights = self.constant(self.random(*sides, kernel, kernel) / (kernel * inputs**0.5))
        bias = self.constant(self.random(outputs))
        problem = kind(x.desc, weights.desc, bias.desc, padding=kernel // 2, groups=groups)
        return self.add(problem, src=x, weights=weights, bias=bias)

    def norm(self, x):
        given = {name: self.random(x.shape[1]) for name in ("mean", "scale", "shift")}
        problem = adapter.BatchNorm(x.desc, use_global_stats=True, use_scale_shift=True)
        return self.add(problem, src=x, variance=1 + self.random(x.shape[1]) ** 2, **given)

    def eltwise(self, x, algorithm="relu"):
        return self.add(adapter.Eltwise(x.desc, algorithm), src=x)

    def combine(self, a, b, algorithm="add"):
        b = b if isinstance(b, Value) else self.constant(b)
        return self.add(adapter.Broadcast([a.desc, b.desc], algorithm), src0=a, src1=b)

    def reshape(self, x, *shape):
        return self.viewed(self.graph.reshape(x, shape), self.expected[x].reshape(shape))

    def transpose(self, x, *order):
        return self.viewed(self.graph.transpose(x, order), self.expected[x].transpose(order))

    def shuffle(self, x):
        n, c, h, w = x.shape
        return self.reshape(self.transpose(self.reshape(x, n, 2, c // 2, h, w), 0, 2, 1, 3, 4), n, c, h, w)

    def halves(self, x, y):
        half = x.shape[1] // 2
        a = self.viewed(self.graph.slice(x, 1, half, 2 * half), self.expected[x][:, half:])
        b = self.viewed(self.graph.slice(y, 1, 0, half), self.expected[y][:, :half])
        return self.add(adapter.Concat([self.eltwise(a).desc, b.desc]), src0=self.eltwise(a), src1=b)

    def outside(self, x):
        (value,) = self.graph.foreign("sine", "no primitive", lambda xs: [np.sin(xs[0].numpy())], [x], [x.desc])
        return self.viewed(value, np.sin(self.expected[x]))

    def check(self, *outputs, tolerance=2e-4, **options):
        program = self.graph.compile(outputs, **options)
        for _ in range(2):  # the second run finds the first one's values in its buffers
            for value, actual in zip(outputs, program.run([self.expected[self.x]]), strict=True):
                assert_close(actual.numpy(), self.expected[value], tolerance=tolerance, label=program.report())
        return program

    def block(self, x):
        y = self.eltwise(self.norm(self.conv(x)))
        return self.eltwise(self.combine(self.norm(self.conv(y)), x))


STEPS = [
    lambda t, x, y: t.conv(x),
    lambda t, x, y: t.conv(x, kernel=1),
    lambda t, x, y: t.conv(x, groups=x.shape[1]),
    lambda t, x, y: t.conv(x, groups=2, kind=adapter.Deconvolution),
    lambda t, x, y: t.norm(x),
    lambda t, x, y: t.eltwise(x),
    lambda t, x, y: t.eltwise(x, "tanh"),
    lambda t, x, y: t.add(adapter.PRelu(x.desc), src=x, slope=t.random(x.shape[1])),
    lambda t, x, y: t.add(adapter.ScaleShift(x.desc), src=x, scale=t.random(x.shape[1]), shift=t.random(x.shape[1])),
    lambda t, x, y: t.combine(x, y),
    lambda t, x, y: t.combine(x, t.random(x.shape[1], 1, 1), "multiply"),
    lambda t, x, y: t.combine(x, t.random(x.shape[3])),
    lambda t, x, y: t.add(adapter.Sum([y.desc, x.desc], [0.5, 1]), src0=y, src1=x),
    lambda t, x, y: t.add(adapter.Sum([x.desc, y.desc], [2, 1]), src0=x, src1=y),
    lambda t, x, y: t.add(adapter.Pooling(x.desc, "max", 3, 1, 1), src=x),
    lambda t, x, y: t.add(adapter.Softmax(x.desc), src=x),
    lambda t, x, y: t.transpose(x, 0, 1, 3, 2),
    lambda t, x, y: t.reshape(t.eltwise(t.reshape(x, len(t.expected[x]), -1)), *x.shape),
    lambda t, x, y: t.shuffle(x),
    lambda t, x, y: t.halves(x, y),
    lambda t, x, y: t.outside(x),
]


@pytest.mark.parametrize("engine", ["cpu", *["cuda"] * gpu.IS_PRESENT])
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99)), min_size=1, max_size=12), st.sampled_from([6, 16])
)
def test_any_graph_gives_what_its_steps_give_one_by_one(engine, steps, channels):
    twin = Twin((2, channels, *[6 if engine == "cpu" else 3] * 2))
    values = [twin.x]
    for step, pick in steps:
        earlier = values[pick % len(values)]
        values.append(step(twin, earlier if pick % 7 == 6 else values[-1], earlier))
    assert twin.check(values[-1], values[steps[0][1] % len(values)], engine=engine).device.startswith(engine)


def test_a_residual_block_is_two_convolutions_and_no_reorder():
    twin = Twin((1, 16, 12, 12))
    assert "4 primitives, 0 inserted reorders" in twin.check(twin.block(twin.block(twin.x))).report()


def test_per_channel_steps_and_a_relu_are_one_pass():
    twin = Twin((1, 16, 5, 5))
    y = twin.combine(twin.combine(twin.norm(twin.x), twin.random(16, 1, 1), "multiply"), twin.random(1))
    assert "1 primitives" in twin.check(twin.eltwise(y)).report()


def test_transposes_around_each_step_do_not_hinder_fusion():
    twin = Twin((1, 9, 9, 16))
    y = twin.x
    for step in (twin.conv, twin.norm):
        y = twin.transpose(step(twin.transpose(y, 0, 3, 1, 2)), 0, 2, 3, 1)
    y = twin.eltwise(twin.combine(twin.combine(y, twin.random(16)), twin.x))
    assert "1 primitives, 0 inserted reorders" in twin.check(y).report()


def test_a_shuffle_keeps_the_layout():
    twin = Twin((1, 16, 5, 5))
    assert "3 primitives, 0 inserted" in twin.check(twin.conv(twin.shuffle(twin.conv(twin.x)))).report()


def test_the_report_names_an_inserted_reorder_and_an_outside_step():
    twin = Twin((1, 16, 5, 5))
    lines = twin.check(twin.outside(twin.conv(twin.x))).report().splitlines()
    assert "inserted reorder" in lines[2] and "f32:nhwc -> 1x16x5x5 f32:nchw" in lines[2]
    assert lines[3].endswith("sine: no primitive") and float(lines[3].split()[0]) > 0


def test_activations_take_a_few_layers_of_memory():
    twin = Twin((1, 16, 16, 16))
    y = twin.x
    for _ in range(6):
        y = twin.block(y)
    assert twin.check(y).activation_bytes == 2 * y.desc.nbytes


def test_weights_are_copied_and_programs_share_them():
    weights, programs = np.ones((16, 16, 1, 1), "f"), []
    for size in (2, 3):
        graph = Graph()
        x, w = graph.input("x", (1, 16, size, size), "f32"), graph.constant(weights)
        programs.append(graph.compile([graph.add("c", adapter.Convolution(x.desc, w.desc), src=x, weights=w)["dst"]]))
    weights[:] = 0
    assert (programs[0].run([np.ones((1, 16, 2, 2), "f")])[0].numpy() == 16).all()
    assert len({program._schedule.tasks[0].inputs["weights"].memory for program in programs}) == 1


def test_steps_on_constants_run_once():
    twin = Twin((1, 4, 3, 3))
    offset = twin.outside(twin.eltwise(twin.transpose(twin.constant(twin.random(3, 3, 4)), 2, 0, 1)))
    assert "1 primitives, 0 inserted reorders, 0 outside" in twin.check(twin.combine(twin.x, offset), offset).report()


def test_int8_stays_in_bytes_between_convolutions():
    twin, ranges = Twin((2, 16, 10, 10)), {}
    y = twin.block(twin.block(twin.conv(twin.x)))
    twin.graph.compile([y]).run([twin.expected[twin.x]], ranges=ranges)
    report = twin.check(y, tolerance=0.04, int8=ranges).report()
    assert report.count("quantise for") == 1 and report.count("u8:nhwc -> 2x16x10x10 u8:nhwc") == 4


def test_threads_share_a_program():
    twin = Twin((1, 16, 24, 24))
    program, found = twin.check(twin.block(twin.x)), {}
    inputs = [twin.random(1, 16, 24, 24) for _ in range(4)]
    expected = [program.run([x])[0].numpy() for x in inputs]

    def work(i):
        found[i] = all((program.run([inputs[i]])[0].numpy() == expected[i]).all() for _ in range(30))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert found == dict.fromkeys(range(4), True)


def test_other_types_keep_their_type():
    graph, x = Graph(), np.arange(32, dtype=np.int16).reshape(1, 2, 4, 4)
    value = graph.input("x", x.shape, "s16")
    (y,) = graph.compile([graph.add("p", adapter.Pooling(value.desc, "max", 2), src=value)["dst"]]).run([x])
    assert y.dtype == "s16" and (y.numpy() == ops.max_pool(x, 2)).all()


def test_mistakes_are_named():
    twin = Twin((1, 4, 3, 3))
    with pytest.raises(InvalidArgument, match=r"\(1, 4, 3, 3\) has no reshape to \(5, -1\)"):
        twin.graph.reshape(twin.x, (5, -1))
    with pytest.raises(InvalidArgument, match="input x is 1x4x3 f32"):
        twin.graph.compile([twin.x]).run([twin.random(1, 4, 3)])
    wrong = twin.graph.foreign("f", "", lambda xs: xs, [twin.x], [MemoryDesc((2,), "f32")])
    with pytest.raises(InvalidArgument, match="f returned"):
        twin.graph.compile(wrong).run([twin.expected[twin.x]])


def test_a_program_that_has_run_still_logs_each_step(capsys):
    twin = Twin((1, 4, 6, 6))
    program = twin.graph.compile([twin.conv(twin.conv(twin.x))], "cpu")
    (quiet,) = program.run([twin.expected[twin.x]])
    with adapter.config(verbose=True):
        (logged,) = program.run([twin.expected[twin.x]])
    assert capsys.readouterr().err.count("convolution forward_inference") == 2
    np.testing.assert_array_equal(logged.numpy(), quiet.numpy())
