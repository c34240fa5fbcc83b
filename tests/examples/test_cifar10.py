import functools
import hashlib
import http.server
import re
import subprocess
import sys
import tarfile
import threading

import gradloom as gl
import numpy as np
import pytest
from gradloom_examples.cifar10 import data
from gradloom_examples.cifar10.model import build_model
from gradloom_examples.cifar10.train import main
from support.example_commands import output, output_of_two_ranks, refusal


def records(count, seed=0):
    rows = np.random.default_rng(seed).integers(256, size=(count, 3073), dtype=np.uint8)
    rows[:, 0] %= 10
    return rows.tobytes()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = tmp_path / "data" / "cifar-10-batches-bin"
    batches.mkdir(parents=True)
    for seed, (name, count) in enumerate({"data_batch_2.bin": 9, "data_batch_5.bin": 12, "test_batch.bin": 5}.items()):
        (batches / name).write_bytes(records(count, seed))
    return batches


def test_a_record_is_a_label_and_three_planes(tmp_path):
    record = bytearray(3073)
    record[0], record[1 + 1024 + 2 * 32 + 5] = 7, 200
    (tmp_path / "data_batch_1.bin").write_bytes(record)
    (images, labels), test = data.read_folder(tmp_path)
    assert (labels.tolist(), np.argwhere(images).tolist(), images.max(), test) == ([7], [[0, 1, 2, 5]], 200, None)


def test_damaged_batches_are_read_exactly_or_refused(tmp_path):
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "data_batch_1.bin", set()
    for _ in range(400):
        content = bytearray(records(3))
        start = rng.choice([0, 3073, 6146, 9219, rng.integers(9219)])
        removed, added = rng.choice([0, 1, 3073, 9219, rng.integers(5000)], 2)
        content[start : start + removed] = rng.bytes(added)
        path.write_bytes(content)
        is_valid = bool(content) and len(content) % 3073 == 0 and max(content[::3073]) < 10
        outcomes.add(is_valid)
        if is_valid:
            pairs = zip(*data.read_batches([path]), strict=True)
            assert b"".join(bytes([label]) + image.tobytes() for image, label in pairs) == content
        else:
            with pytest.raises(ValueError, match=r"data_batch_1\.bin: "):
                data.read_batches([path])
    assert outcomes == {True, False}


@pytest.mark.parametrize(("name", "parameters"), [("simple", 22_466), ("vgg", 28_144_010)])
def test_models_have_glows_size_and_initial_weights(name, parameters):
    model = build_model(gl.Context(), name)
    assert sum(parameter.size for parameter in model.parameters()) == parameters
    first = model[0].weight.numpy()
    assert np.abs(first).max() == pytest.approx(np.sqrt(3 / first[0].size), rel=0.02)
    np.testing.assert_allclose(model[-1].bias, 0.1)


def test_it_reports_each_epoch_and_saves_the_model_that_it_measured(folder, capsys):
    text = output(capsys, main, folder.parent, "--epochs", 2)
    assert len(re.findall(r"test_acc=[\d.]+\+-[\d.]+%", text)) == 2
    model = build_model(gl.Context("reference"), "simple")
    model.load_state_dict(gl.load("cifar-simple.gguf"))
    images, labels = data.read_batches([folder / "test_batch.bin"])
    logits = model(images / 255)
    assert float(re.findall(r"test_loss=([\d.]+)", text)[-1]) == pytest.approx(
        float(gl.cross_entropy(logits, labels)), abs=1e-4
    )
    assert re.findall(r"predicted (\w+)", text) == [data.CLASSES[index] for index in logits.numpy().argmax(1)]


def test_without_a_test_batch_it_holds_images_out(folder, capsys):
    (folder / "test_batch.bin").unlink()
    main([str(folder), "--epochs=1"])
    assert "19 training and 2 test images" in capsys.readouterr().err


def test_resuming_and_two_ranks_give_one_runs_weights(folder, capsys):
    output(capsys, main, folder, "--epochs=2", "-o", "whole.npz")
    output(capsys, main, folder, "--epochs=1", "--checkpoint=run.ckpt")
    resumed = output(capsys, main, folder, "--epochs=2", "--checkpoint=run.ckpt", "--resume", "-o", "resumed.npz")
    assert resumed.count("test_acc=") == 1
    for name, value in gl.load("whole.npz").items():
        np.testing.assert_array_equal(gl.load("resumed.npz")[name], value)
    assert output_of_two_ranks(main, folder, "--epochs=2", "-o", "ranks.npz").count("test_acc=") == 2
    for name, value in gl.load("whole.npz").items():
        np.testing.assert_allclose(gl.load("ranks.npz")[name], value, atol=1e-5)


def test_bad_input_is_refused_in_one_line(folder, capsys, tmp_path):
    model = tmp_path / "cifar-simple.gguf"
    model.write_bytes(b"earlier")
    assert "nowhere: No such file" in refusal(capsys, main, "nowhere")
    assert "no data_batch_*.bin" in refusal(capsys, main, tmp_path)
    assert "no/model.gguf: cannot write" in refusal(capsys, main, folder, "-o", "no/model.gguf")
    assert "model.pt: " in refusal(capsys, main, folder, "-o", "model.pt")
    assert "unknown backend" in refusal(capsys, main, folder, "--backend=tpu")
    (folder / "test_batch.bin").write_bytes(records(2)[:-1])
    assert re.search(r"test_batch\.bin: truncated.* 6145 bytes", refusal(capsys, main, folder))
    (folder / "test_batch.bin").write_bytes(records(1) + bytes([10] * 3073))
    assert "test_batch.bin: record 2 has the label 10" in refusal(capsys, main, folder)
    assert model.read_bytes() == b"earlier"


def test_download_checks_and_unpacks_the_archive(folder, capsys, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / data.ARCHIVE, "w:gz") as archive:
        archive.add(folder, folder.name)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        arguments = ["new", "--download", f"--mirror=http://127.0.0.1:{server.server_port}/", "--epochs=1"]
        assert "checksum is wrong" in refusal(capsys, main, *arguments)
        monkeypatch.setattr(data, "CHECKSUM", hashlib.sha256((tmp_path / data.ARCHIVE).read_bytes()).hexdigest())
        assert "test_acc=" in output(capsys, main, *arguments)
        server.shutdown()
    assert "test_acc=" in output(capsys, main, *arguments)
    unpacked = {path.name: path.read_bytes() for path in (tmp_path / "new" / folder.name).iterdir()}
    assert unpacked == {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_learns_the_real_sample(data_dir, tmp_path, capsys):
    subprocess.run([sys.executable, data_dir / "cifar10" / "unpack.py", tmp_path], check=True)
    text = output(capsys, main, tmp_path, "--epochs=2", "-o", tmp_path / "model.gguf")
    assert float(re.findall(r"test_acc=([\d.]+)", text)[-1]) > 37  # PyTorch's accuracy after one epoch.


def test_its_own_output_is_tested_again(folder, capsys):
    trained = output(capsys, main, folder, "--epochs=1", "-o", "model.npz")
    assert output(capsys, main, folder, "--epochs=0", "--load=model.npz").strip() in trained
    assert "not a cifar-vgg model" in refusal(capsys, main, folder, "--model=vgg", "--load=model.npz")


def test_upper_case_names_are_read_too(folder):
    for name in ("data_batch_5.bin", "test_batch.bin"):
        (folder / name).rename(folder / name.upper())
    assert [len(samples.labels) for samples in data.read_folder(folder)] == [21, 5]
