"""Training with the drop-ins: in one process, in two, and beside forked workers."""

import copy
import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import paddle
import pytest
from harness import assert_close
from paddle.vision.models.resnet import BasicBlock

import adapter
from adapter import ops
from adapter.paddle import nn

pytestmark = pytest.mark.filterwarnings("ignore:When training")
IMAGES = np.random.default_rng(0).normal(size=(16, 3, 12, 12)).astype(np.float32)
LABELS = np.arange(16) % 4


def network(*middle):
    layers = paddle.nn
    head = (layers.AdaptiveAvgPool2D(2), layers.Flatten(), layers.Linear(32, 4))
    return layers.Sequential(layers.Conv2D(3, 8, 3), layers.ReLU(), layers.MaxPool2D(2), *middle, *head)


def train(model, steps, rows=slice(None)):
    optimizer, losses = paddle.optimizer.Momentum(0.1, parameters=model.parameters()), []
    for _ in range(steps):
        loss = paddle.nn.functional.cross_entropy(model(paddle.to_tensor(IMAGES[rows])), paddle.to_tensor(LABELS[rows]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


def test_the_loss_follows_paddles():
    paddle.seed(0)
    theirs = network(BasicBlock(8, 8), paddle.nn.LocalResponseNorm(3, 0.1), paddle.nn.Conv2DTranspose(8, 8, 2, 2))
    ours = nn.swap(copy.deepcopy(theirs))
    losses = train(ours, 25)
    np.testing.assert_allclose(losses, train(theirs, 25), rtol=2e-3)
    assert losses[-1] < losses[0] / 2
    assert_close(*(model.eval()(paddle.to_tensor(IMAGES)).numpy() for model in (ours, theirs)), tolerance=2e-3)


def train_one_rank(folder):
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    paddle.seed(rank)  # DataParallel starts both from the first one's parameters
    model = nn.swap(network())
    train(paddle.DataParallel(model), 5, slice(rank, None, 2))
    np.savez(f"{folder}/{rank}.npz", **{name: each.numpy() for name, each in model.state_dict().items()})


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_train_as_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        endpoints = [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
    shared = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "PADDLE_TRAINERS_NUM": "2"}
    shared |= {"PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints), "PADDLE_MASTER": endpoints[0]}
    with ExitStack() as stack:
        ranks = []
        for rank, endpoint in enumerate(endpoints):
            own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
            command = [sys.executable, __file__, tmp_path]
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=os.environ | shared | own)))
            stack.callback(ranks[-1].kill)
        assert [each.wait(120) for each in ranks] == [0, 0]
    paddle.seed(0)
    train(alone := network(), 5)
    for rank in range(2):
        with np.load(tmp_path / f"{rank}.npz") as found:
            for name, expected in alone.state_dict().items():
                assert_close(found[name], expected.numpy(), tolerance=1e-4, label=name)


@pytest.mark.skipif(sys.platform != "linux", reason="Paddle forks workers only on Linux")
def test_calls_in_forked_data_loader_workers():
    class Thumbnails(paddle.io.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            pixels = np.random.default_rng(index).random((1, 256, 256, 3), np.float32)
            with adapter.config(threads=3):
                halved = ops.avg_pool(adapter.convert(pixels, "NHWC", "NCHW"), 2)
                return nn.MaxPool2D(2)(paddle.to_tensor(halved)).numpy(), os.getpid()

    expected = [Thumbnails()[index][0] for index in range(4)]  # starts the threads that a fork leaves behind
    batches = list(paddle.io.DataLoader(Thumbnails(), num_workers=2, use_shared_memory=False, timeout=60))
    np.testing.assert_array_equal([images.numpy()[0] for images, _ in batches], expected)
    assert len({int(pid[0]) for _, pid in batches} - {os.getpid()}) == 2


@pytest.mark.parametrize("wanted", [[0], [1], [2], [0, 2]])
def test_paddle_grad_may_ask_for_some_gradients(wanted):
    theirs, found = paddle.nn.Conv2D(3, 2, 3), []
    for layer in (nn.swap(copy.deepcopy(theirs)), theirs):
        sources = [paddle.to_tensor(IMAGES, stop_gradient=False), layer.weight, layer.bias]
        found.append(paddle.grad(layer(sources[0]).square().sum(), [sources[i] for i in wanted]))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual.numpy(), expected.numpy())


def test_a_second_backward_pass_is_an_error_and_not_a_crash():
    x = paddle.to_tensor(IMAGES, stop_gradient=False)
    loss = paddle.nn.functional.relu_(ops.max_pool(x, 2)).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(OSError, match="second backward pass"):  # Paddle's type for any error in a backward pass
        loss.backward()


def test_paddle_grad_may_come_before_the_backward_pass():
    x = paddle.to_tensor(IMAGES, stop_gradient=False)
    loss = ops.lrn(x, 3).sum()
    (first,), (second,) = (paddle.grad(loss, x, retain_graph=True) for _ in range(2))
    loss.backward()
    assert first.tolist() == second.tolist() == x.grad.tolist()


def test_a_gradient_of_a_gradient_is_refused():
    x = paddle.to_tensor(IMAGES, stop_gradient=False)
    with pytest.raises(OSError, match="create_graph"):
        paddle.grad(ops.lrn(x, 3).sum(), x, create_graph=True)


def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", "--steps", "20"])
    runpy.run_path(Path(__file__).parents[1] / "examples/train.py", run_name="__main__")
    assert int(capsys.readouterr().out.split()[-1].rstrip("%")) > 70


if __name__ == "__main__":
    train_one_rank(sys.argv[1])
