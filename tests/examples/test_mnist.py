import functools
import hashlib
import http.server
import re
import subprocess
import sys
import threading
from pathlib import Path

import gguf
import gradloom as gl
import numpy as np
import pytest
from gradloom_examples.mnist import digits, models
from gradloom_examples.mnist.evaluate import main as mnist_eval
from gradloom_examples.mnist.train import main as mnist_train

FASHION = Path("/usr/share/datasets/fashion-mnist")
ARCHITECTURES = ["mnist-fc", "mnist-cnn"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_idx(path, array):
    Path(path).write_bytes(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())


@pytest.fixture
def few():
    images, labels = digits.sample("test")
    write_idx("images", images[:53])
    write_idx("labels", labels[:53])
    return ["images", "labels"]


def files(folder, part):
    return [str(folder / f"{part}-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]


def results(output):
    found = re.search(r"^test_loss=(\d+\.\d{6})\+-\d\.\d{6}\ntest_acc=(\d+\.\d\d)\+-(\d+\.\d\d)%$", output, re.M)
    return tuple(map(float, found.groups()))


def refusal(main, arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    output = capsys.readouterr()
    assert stop.value.code and "epoch" not in output.out
    [line] = output.err.splitlines()
    return line


@pytest.mark.parametrize(
    ("architecture", "loss", "accuracy"),
    [("mnist-fc", 0.066868, (98.05, 0.14)), ("mnist-cnn", 0.048894, (98.35, 0.13))],
)
def test_ggmls_models_give_ggmls_results(data_dir, capsys, architecture, loss, accuracy):
    mnist_eval([str(data_dir / "gguf" / f"{architecture}-f32.gguf"), *files(data_dir / "mnist", "t10k"), "CPU"])
    output = capsys.readouterr().out
    assert results(output)[0] == pytest.approx(loss, abs=1e-4) and results(output)[1:] == accuracy
    assert "us/image" in output and "####" in output and "predicted digit is" in output


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_our_files_have_ggmls_layout(data_dir, few, architecture):
    def layout(path):
        reader = gguf.GGUFReader(path)
        tensors = {tensor.name: (tensor.shape.tolist(), tensor.tensor_type) for tensor in reader.tensors}
        return reader.fields["general.architecture"].contents(), tensors

    mnist_train([architecture, "ours.gguf", *few, "--epochs=1"])
    assert layout("ours.gguf") == layout(data_dir / "gguf" / f"{architecture}-f32.gguf")


def test_a_run_on_all_of_mnist_learns_in_under_200_mb(data_dir, capsys):
    program = "import sys, gradloom_examples.mnist.train as t; t.main(sys.argv[1:]); print(*open('/proc/self/status'))"
    command = [sys.executable, "-c", program, "mnist-cnn", "m.gguf", *files(data_dir / "mnist", "train"), "--epochs=2"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) * 1024 < 200e6
    mnist_eval(["m.gguf", *files(data_dir / "mnist", "t10k")])
    assert results(capsys.readouterr().out)[1] > 90


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_works_as_it_is(capsys):
    mnist_train(["mnist-fc", "m.gguf", *files(FASHION, "train"), "--epochs=1"])
    mnist_eval(["m.gguf", *files(FASHION, "t10k")])
    assert results(capsys.readouterr().out)[1] > 75


def test_both_commands_work_with_no_arguments_and_say_so(capsys):
    mnist_eval([])
    output = capsys.readouterr()
    assert "training one on the bundled sample" in output.err and results(output.out)[1] > 88
    assert not list(Path().iterdir())
    mnist_train([])
    assert "bundled sample of 4000" in capsys.readouterr().err
    mnist_eval([])
    output = capsys.readouterr()
    assert "bundled sample of 1000" in output.err and "training" not in output.err and results(output.out)[1] > 92


def test_the_samples_parts_share_no_image():
    train, test = ({image.tobytes() for image in digits.sample(part).images} for part in ("train", "test"))
    assert (len(train), len(test), len(train & test)) == (4000, 1000, 0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_two_batches_of_500_give_the_update_of_one_of_1000(architecture):
    updates = []
    for physical in (500, 1000):
        ctx = gl.Context()
        network = models.Network(ctx, architecture)
        before = {name: tensor.numpy() for name, tensor in network.tensors.items()}
        data = digits.sample("test").dataset()
        gl.fit(ctx, network, data, gl.optim.SGD(1), batch_size=1000, physical_batch_size=physical)
        updates.append({name: tensor.numpy() - before[name] for name, tensor in network.tensors.items()})
    for name, whole in updates[1].items():
        assert np.abs(updates[0][name] - whole).max() < 1e-4 * np.abs(whole).max(), name


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_onnx_files_give_the_same_results(few, capsys, architecture):
    found = []
    for path in ("m.gguf", "m.onnx"):
        mnist_train([architecture, path, *few, "--epochs=2"])
        mnist_eval([path, *few, "--batch-size=20"])
        found.append(results(capsys.readouterr().out))
    assert found[1] == pytest.approx(found[0], abs=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_exported_graph_gives_the_same_results(few, capsys, architecture):
    mnist_train([architecture, "m.gguf", *few, "--epochs=2", "--export-graph=graph.gguf", "--export-batch-size=20"])
    found = []
    for path in ("m.gguf", "graph.gguf"):
        mnist_eval([path, *few])
        found.append(results(capsys.readouterr().out))
    assert found[1] == pytest.approx(found[0], abs=1e-5)


def test_a_saved_training_step_is_measured_without_training(few, capsys):
    ctx, weights = gl.Context(), np.random.default_rng(0).normal(0, 1e-3, (784, 10))
    pixels, labels = ctx.input((7, 784), "uint8", name="pixels"), ctx.input(7, "int64", name="labels")
    logits = pixels.astype("float32") @ ctx.param(weights)
    loss = gl.cross_entropy(logits, labels)
    ctx.graph(loss, logits).backward(loss).optimize(gl.optim.SGD(1)).save("m.gguf")
    mnist_eval(["m.gguf", *few])
    predictions = (gl.read_idx("images").reshape(-1, 784) @ weights).argmax(1)
    assert results(capsys.readouterr().out)[1] == round(100 * (predictions == gl.read_idx("labels")).mean(), 2)
    for graph in (ctx.graph(loss), ctx.graph(logits + loss)):
        graph.save("m.gguf")
        assert "m.gguf: not an MNIST model" in refusal(mnist_eval, ["m.gguf", *few], capsys)


def test_a_foreign_onnx_model_runs_if_it_fits(few, capsys):
    import onnx
    from onnx import helper

    def save(pixels, classes):
        weights = np.random.default_rng(0).normal(size=(pixels, classes)).astype(np.float32)
        sizes = {"x": pixels, "y": classes}
        x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [7, sizes[name]])] for name in "xy")
        nodes, stored = [helper.make_node("MatMul", ["x", "w"], ["y"])], [onnx.numpy_helper.from_array(weights, "w")]
        onnx.save(helper.make_model(helper.make_graph(nodes, "g", x, y, stored)), "m.onnx")
        return weights

    predictions = (gl.read_idx("images").reshape(-1, 784) @ save(784, 10)).argmax(1)
    mnist_eval(["m.onnx", *few])
    assert results(capsys.readouterr().out)[1] == round(100 * (predictions == gl.read_idx("labels")).mean(), 2)
    for sizes in ((100, 10), (784, 3)):
        save(*sizes)
        assert "m.onnx: not an MNIST model" in refusal(mnist_eval, ["m.onnx", *few], capsys)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_resumed_command_writes_the_same_file(few, capsys, architecture):
    options = [*few, "--batch-size=16", "--physical-batch-size=8", "--seed=4"]
    mnist_train([architecture, "whole.gguf", *options, "--epochs=3"])
    for epochs in (1, 3):
        capsys.readouterr()
        mnist_train([architecture, "parts.gguf", *options, f"--epochs={epochs}", "--checkpoint=run", "--resume"])
    assert re.findall(r"epoch (\d)", capsys.readouterr().out) == ["2", "3"]
    assert Path("parts.gguf").read_bytes() == Path("whole.gguf").read_bytes()


def test_plots_are_drawn(few):
    mnist_train(["mnist-fc", "m.gguf", "--plot", "curves.svg", *few, "--epochs=2"])
    mnist_eval(["m.gguf", *few, "--plot", "confusion.png"])
    assert "validation" in Path("curves.svg").read_text()
    assert Path("confusion.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.gguf nothing labels", "nothing: No such file"),
        ("m.gguf cut labels", "cut: truncated"),
        ("m.gguf labels images", "labels: expected 28x28 images .* swapped"),
        ("m.gguf images fewer", "images has 53 images, but fewer has 52 labels"),
        ("m.gguf images tens", "tens: the label 10 at index 0"),
        ("m.gguf images .", r"\.: Is a directory"),
        ("m.gguf images labels TPU", "unknown backend 'TPU'"),
        ("m.gguf images", "IMAGES needs LABELS"),
        ("m.gguf images labels --batch-size=0", "at least 1"),
        ("m.gguf images labels --plot=nowhere/p.png", "nowhere/p.png: cannot write"),
        ("m.gguf images labels --plot=p.txt", "p.txt: .* must end in"),
        ("nowhere/m.gguf images labels", "nowhere/m.gguf: .*No such file"),
        ("m.bin images labels", "m.bin: "),
    ],
)
@pytest.mark.parametrize("main", [mnist_train, mnist_eval])
def test_bad_input_gets_one_line(few, capsys, main, arguments, message):
    Path("cut").write_bytes(Path("images").read_bytes()[:-1])
    write_idx("fewer", np.zeros(52, np.uint8))
    write_idx("tens", np.full(53, 10, np.uint8))
    models.save(models.Network(gl.Context(), "mnist-cnn"), Path("m.gguf"))
    before = Path("m.gguf").read_bytes()
    assert re.search(message, refusal(main, ["mnist-fc"] * (main is mnist_train) + arguments.split(), capsys))
    assert Path("m.gguf").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--resume"], "needs --checkpoint"),
        (["--checkpoint=m.gguf"], "same file"),
        (["--checkpoint=images"], "same file"),
        (["--checkpoint=."], "cannot write"),
        (["--lr=1e30", "--batch-size=10"], "the loss is"),
    ],
)
def test_bad_training_options_get_one_line(few, capsys, options, message):
    assert message in refusal(mnist_train, ["mnist-fc", "m.gguf", *few, *options], capsys)
    assert not Path("m.gguf").exists()


def test_a_model_with_the_wrong_tensors_is_refused(few, capsys):
    right = {name: np.zeros(shape, np.float32) for name, shape in models.SHAPES["mnist-cnn"].items()}
    for tensors, architecture, message in [
        (right, "llama", "general.architecture is 'llama'"),
        (right, "mnist-fc", "fc1.weight of mnist-fc is missing"),
        (right | {"dense.bias": np.zeros(9, np.float32)}, "mnist-cnn", "dense.bias has the shape (9,)"),
        (right | {"dense.bias": np.full(10, np.nan, np.float32)}, "mnist-cnn", "dense.bias must hold finite"),
        (right | {"conv3.bias": np.zeros(9, np.float32)}, "mnist-cnn", "conv3.bias is no part"),
    ]:
        gl.save("m.gguf", tensors, {"general.architecture": architecture})
        line = refusal(mnist_eval, ["m.gguf", *few], capsys)
        assert "m.gguf: " in line and message in line


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves the folder "served" on loopback. Gives the arguments that point at it, and the requested paths."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *ignored):
            requests.append(self.path)

        def log_error(self, *ignored):
            pass

    Path("served").mkdir()
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield ["--download", "--mirror", f"http://127.0.0.1:{server.server_port}/"], requests
        server.shutdown()


def test_download_fetches_each_file_once(few, mirror, monkeypatch, capsys):
    arguments, requests = mirror
    for part, names in list(digits.DOWNLOADS.items()):
        contents = {name: Path(source).read_bytes() for name, source in zip(names, few, strict=True)}
        for name, content in contents.items():
            Path("served", name).write_bytes(content)
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        monkeypatch.setitem(digits.DOWNLOADS, part, checksums)
    for _ in range(2):
        mnist_train([*arguments, "--epochs=1"])
        mnist_eval(arguments)
        assert "53 images took" in capsys.readouterr().out
    assert len(requests) == len(set(requests)) == 4


def test_a_failed_or_wrong_download_is_refused(mirror, capsys):
    assert re.search("train-images-idx3-ubyte.gz: the download failed: 404", refusal(mnist_train, mirror[0], capsys))
    Path("served/train-images-idx3-ubyte.gz").write_text("<html>")
    assert "train-images-idx3-ubyte.gz: its checksum is wrong" in refusal(mnist_train, mirror[0], capsys)
    assert not list(Path("cache/mnist").iterdir())
