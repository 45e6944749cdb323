"""Write a Caffe2 model as its two files, load them, and let it tell which way the stripes of an image run.

Given a folder, it keeps the files there for `adapter run`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from adapter.caffe2 import CreateOperator, NetDef, Predictor, Workspace, load_net, save_net

CLASSES = ("vertical", "horizontal", "diagonal", "antidiagonal")


def stripes(size):
    """One image of each class."""
    y, x = np.mgrid[:size, :size]
    return np.stack([np.sin(1.3 * phase) for phase in (x, y, x - y, x + y)])[:, None].astype(np.float32)


def write_model(folder):
    filters = stripes(5) - stripes(5).mean((2, 3), keepdims=True)  # each responds to the stripes that it looks like
    init = [
        CreateOperator("GivenTensorFill", [], "conv_w", shape=filters.shape, values=filters),
        CreateOperator("GivenTensorFill", [], "fc_w", shape=[4, 4], values=np.eye(4)),
        CreateOperator("ConstantFill", [], "fc_b", shape=[4]),
    ]
    predict = [
        CreateOperator("Conv", ["data", "conv_w"], "conv", kernel=5, pad=2),
        CreateOperator("Relu", "conv", "conv"),
        CreateOperator("AveragePool", "conv", "pool", global_pooling=1),
        CreateOperator("FC", ["pool", "fc_w", "fc_b"], "fc"),
        CreateOperator("Softmax", "fc", "prob"),
    ]
    inputs = ["data", "conv_w", "fc_w", "fc_b"]
    save_net(folder / "init_net.pb", NetDef(name="init", op=init))
    save_net(
        folder / "predict_net.pbtxt",
        NetDef(name="stripes", op=predict, external_input=inputs, external_output=["prob"]),
    )


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_model(folder)
    images = stripes(64) + np.random.default_rng(0).standard_normal((4, 1, 64, 64), np.float32)
    np.save(folder / "images.npy", images)
    init_net, predict_net = load_net(folder / "init_net.pb"), load_net(folder / "predict_net.pbtxt")

    predictor = Predictor(init_net, predict_net)
    (probabilities,) = predictor.run([images])
    for truth, row in zip(CLASSES, probabilities, strict=True):
        print(f"noisy {truth} stripes look {CLASSES[row.argmax()]} ({row.max():.0%})")
    print(predictor.report())

    workspace = Workspace()  # unlike a Predictor, it keeps every blob
    workspace.RunNetOnce(init_net)
    workspace.FeedBlob("data", images)
    workspace.RunNetOnce(predict_net)
    print("the feature maps have shape", workspace.FetchBlob("conv").shape)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
