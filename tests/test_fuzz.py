"""Whatever is typed, stored or passed, the answer is a result or one of our errors."""

import inspect
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import adapter
from adapter import AdapterError, FormatTag, InvalidArgument, MemoryDesc, Quant, ops, post
from adapter.core import config

TAGS = st.from_regex(r"[nchwNCHWoiOIabAB]{1,4}([0-9]{1,2}[nchwoiab]){0,3}(_s8s8)?", fullmatch=True)
LEAVES = st.none() | st.booleans() | st.integers() | st.integers(-2, 9) | st.floats() | st.text(max_size=5) | TAGS
JSON = st.recursive(
    LEAVES, lambda each: st.lists(each, max_size=4) | st.dictionaries(st.text(max_size=3), each), max_leaves=6
)


@st.composite
def well_formed_tags(draw):
    letters = draw(st.permutations("nchw"))
    blocks = draw(st.lists(st.tuples(st.integers(1, 5), st.sampled_from("nchw")), max_size=3))
    split = {letter for _, letter in blocks}
    return "".join(each.upper() if each in split else each for each in letters) + "".join(f"{n}{a}" for n, a in blocks)


@given(st.text() | TAGS | well_formed_tags())
def test_a_tag_is_refused_or_holds_every_element(text):
    try:
        tag = FormatTag(text)
    except InvalidArgument as error:
        assert "unknown format tag" in str(error)
        return
    if tag.rank is not None:
        values = np.arange(3**tag.rank).astype(np.int8).reshape((3,) * tag.rank)
        assert (adapter.reorder(values, tag).numpy() == values).all()


LINES = st.tuples(st.sampled_from([*config.KEYS, "Threads", "x.y"]), JSON | st.sampled_from(["avx2", "cpu", "ref"]))


@given(
    st.binary() | st.lists(LINES).map(lambda lines: "\r\n".join(f"{k} = {json.dumps(v)}" for k, v in lines).encode())
)
def test_a_configuration_file_is_refused_or_valid(tmp_path, data):
    (path := tmp_path / "adapter.toml").write_bytes(data)
    try:
        settings = config.Settings(1).updated(config._read_file(path), str(path))
    except InvalidArgument as error:
        assert str(path) in str(error)
        return
    assert 1 <= settings.threads <= config.MAX_THREADS and settings.isa in ("any", *config.ISAS)


@given(st.data())
def test_file_metadata_is_refused_or_fits_the_bytes(tmp_path, data):
    record = {"shape": [2, 3, 2, 2], "dtype": "u8", "format": "nchw", "quant": [0.5, 3]}
    plausible = st.sampled_from(["bin", "s8", "any", "strided", "wino_fmt", "rnn_packed", [[2, 3, 2, 2], [2, 0, 8, 0]]])
    record |= data.draw(st.dictionaries(st.sampled_from([*record, "packing"]), JSON | plausible, max_size=2))
    header = data.draw(st.just({"version": 1, "tensors": {"x": record}}) | JSON)
    save_file(
        {"x": np.ones((2, 3, 2, 2), np.uint8)}, path := tmp_path / "x.safetensors", {"adapter": json.dumps(header)}
    )
    try:
        tensor = adapter.load(path)["x"]
    except InvalidArgument as error:
        assert str(path) in str(error)
        return
    assert tensor.desc.nbytes == 24
    with suppress(AdapterError):
        tensor.numpy()


X, VECTOR = np.ones((2, 4, 5, 6), "f"), np.ones(4, "f")
VALID = {
    "x": X,
    "a": X,
    "b": X,
    "src": X,
    "obj": X,
    "xs": [X, X],
    "weights": np.ones((4, 4, 3, 3), "f"),
    "rois": np.float32([[0, 1, 1, 3, 3]]),
    "algorithm": "tanh",
    "src_layout": "NCHW",
    "dst_layout": "NHWC",
    **dict.fromkeys(("kernel", "size", "output_size", "groups"), 2),
    **dict.fromkeys(("scale", "shift", "slope", "thresholds"), VECTOR),
    **dict.fromkeys(("weights_layer", "weights_iter"), np.ones((1, 1, 4, 4, 4), "f")),
}
ODD = [
    *(X[:0], X[:, :0], X[0], X[::-1, :, ::2], X.astype("u1"), X.astype("i4"), X.astype(object), X * np.nan),
    *(np.float32(2), np.ones(()), VECTOR, np.int64([2, 2]), [X, None], [X, VECTOR], object(), b"ab", 1j, {"src": 1}),
    *(
        2**31 - 1,
        2**31,
        2**64,
        10**400,
        "same",
        "nChw8c",
        "bin",
        "any",
        "wino_fmt",
        "s8",
        [[1, 2], [3]],
        ((0, 9), (9, 0)),
    ),
    *(MemoryDesc(X.shape, "f32", "any"), adapter.reorder(X, "nhwc", dtype="bin"), adapter.reorder(X, "nChw3c")),
    *([post.Sum(X)], [post.PRelu()], [post.DepthwiseConv()], [post.Binarize(VECTOR)], {"dst": Quant([1, 2])}),
]


@pytest.mark.parametrize("function", [*(getattr(ops, name) for name in ops.__all__), adapter.reorder, adapter.convert])
def test_any_argument_gives_a_result_or_one_of_our_errors(function):
    parameters = inspect.signature(function).parameters
    arguments = {name: VALID[name] for name, each in parameters.items() if each.default is each.empty}
    arguments |= {ops.rnn: {"x": X[..., 0].transpose(0, 2, 1)}, ops.linear: {"weights": X}}.get(function, {})
    assert function(**arguments) is not None
    wrong = []
    for name in parameters:
        for value in [*ODD, None, -1, 0, 0.5, np.inf, True, "", [], [0]]:
            if name == "out" and isinstance(value, np.ndarray):
                value = value.copy()
            try:
                function(**arguments | {name: value})
            except (AdapterError, MemoryError):
                pass
            except Exception as error:
                if parameters[name].default is not False or "truth value" not in str(error):  # an array for a flag
                    wrong.append(f"{name}={str(value)[:30]!r}: {error!r:.90}")
    assert not wrong, "\n".join(wrong)
