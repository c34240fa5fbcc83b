import io
import re
import tracemalloc
import unicodedata

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom_examples.char_rnn.model import CharLSTM, sample
from gradloom_examples.char_rnn.text import read_text, split_into_windows
from gradloom_examples.char_rnn.train import main
from support.example_commands import output, output_of_two_ranks, refusal

# What follows a space depends on the characters before it, so a sampler that drops its state cannot repeat this.
LINE = "é 猫 ж 🙂 x\n"
SMALL = ("--hidden=24", "--window=12", "--batch-size=8")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(LINE * 40, "utf-8")
    return tmp_path / "text.txt"


def test_it_learns_a_text_in_mixed_scripts_from_standard_input(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LINE.encode() * 40)))
    text = output(
        capsys, main, "-", *SMALL, "--steps=200", "--lr=0.02", "--chars=27", "--temperature=0", "--prompt=é 猫"
    )
    assert float(re.findall(r"step 200: .*val_loss=([\d.]+)", text)[0]) < 0.2
    assert text.endswith(f"s)\n{LINE * 3}\n\n")


@pytest.mark.parametrize(
    "saved",
    [
        LINE.encode("utf-8-sig"),
        LINE.replace("\n", "\r\n").encode(),
        LINE.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", LINE).encode(),
    ],
    ids=["bom", "crlf", "cr", "decomposed"],
)
def test_the_way_that_a_text_was_saved_makes_no_difference(saved):
    assert read_text(io.BytesIO(saved), "text") == LINE


def test_samples_are_utf8_in_an_ascii_locale(file, monkeypatch):
    printed = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed, "ascii"))
    main([str(file), *SMALL, "--steps=1", "--prompt=猫"])
    assert "\n猫" in printed.getvalue().decode()


def test_sampling_follows_pytorch_on_the_whole_text():
    model = CharLSTM(gl.Context(), 9, 16)
    for parameter in model.parameters():
        gl.init.normal(parameter)
    lstm = torch.nn.LSTM(9, 16)
    lstm.load_state_dict({name: torch.tensor(value) for name, value in model.lstm.state_dict().items()})

    def scores(text):
        hidden = lstm(torch.eye(9)[text])[0].detach().numpy()
        return hidden @ model.head.weight.numpy().T + model.head.bias.numpy()

    prompt = [3, 1, 4]
    greedy = sample(model, prompt, 30, 0, seed=0)
    assert greedy == scores(prompt + greedy)[2:-1].argmax(1).tolist()
    drawn = sample(model, prompt, 3000, 2.5, seed=0)
    probabilities = torch.softmax(torch.tensor(scores(prompt + drawn)[2:-1]) / 2.5, 1).numpy()
    assert probabilities[range(3000), drawn].mean() == pytest.approx((probabilities**2).sum(1).mean(), abs=0.015)


def test_forget_biases_total_two():
    lstm = CharLSTM(gl.Context(), 5, 3).lstm
    np.testing.assert_allclose(lstm.bias_ih_l0 + lstm.bias_hh_l0, np.repeat([0.2, 2, 0.2, 0.2], 3), rtol=1e-6)


def test_windows_take_no_memory_and_keep_validation_apart():
    numbers = np.arange(1_000_000, dtype=np.int32)
    tracemalloc.start()
    training, validation = split_into_windows(numbers, 50, "text")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    (inputs, targets), (held_out, _) = training._arrays, validation._arrays
    np.testing.assert_array_equal(targets, inputs + 1)
    assert targets.max() < held_out.min() == 950_000


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_resuming_gives_the_same_weights_and_sample(file, capsys, optimizer):
    options = [file, *SMALL, f"--optimizer={optimizer}"]
    whole = output(capsys, main, *options, "--steps=9", "-o", "whole.gguf")
    output(capsys, main, *options, "--steps=4", "--checkpoint=run.ckpt")
    for _ in range(2):  # The second time, the run is already finished.
        resumed = output(capsys, main, *options, "--steps=9", "--checkpoint=run.ckpt", "--resume", "-o", "resumed.gguf")
        assert re.sub(r"\(.* s\)", "", resumed) == re.sub(r"\(.* s\)", "", whole)
    for name, value in gl.load("whole.gguf").items():
        np.testing.assert_array_equal(gl.load("resumed.gguf")[name], value)
    assert gl.load("whole.gguf").metadata["char-lstm.alphabet"] == "\n xéж猫🙂"


def test_two_ranks_give_one_processs_weights(file, capsys):
    options = [file, *SMALL, "--optimizer=sgd", "--steps=5"]
    output(capsys, main, *options, "-o", "one.npz")
    assert output_of_two_ranks(main, *options, "-o", "two.npz").count("val_loss=") == 1
    for name, value in gl.load("one.npz").items():
        np.testing.assert_allclose(gl.load("two.npz")[name], value, atol=1e-5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too short: it has 0 characters"),
        (b"a" * 101, "too short: it has 101 characters"),
        ("fine\ncafé au lait".encode("latin-1") * 20, "not UTF-8 text (byte 0xe9 on line 2)"),
        (("plain" * 50).encode("utf-16"), "not UTF-8"),
        (("plain" * 50).encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["empty", "short", "latin-1", "utf-16", "utf-16-le"],
)
def test_bad_text_is_refused_in_one_line(file, capsys, content, cause):
    file.write_bytes(content)
    line = refusal(capsys, main, file)
    assert f"{file}: " in line
    assert cause in line


def test_bad_options_are_refused_before_training(file, capsys):
    assert "absent.txt: No such file" in refusal(capsys, main, "absent.txt")
    assert "'Q', which is not in the text" in refusal(capsys, main, file, "--prompt=xQ")
    assert "--temperature" in refusal(capsys, main, file, "--temperature=nan")


def test_it_learns_shakespeare(data_dir, capsys):
    text = output(capsys, main, data_dir / "text" / "tinyshakespeare.txt", "--steps=200", "--chars=0")
    # What counting the text's pairs of characters achieves.
    assert float(re.findall(r"val_loss=([\d.]+)", text)[-1]) < 2.45


@pytest.mark.parametrize("saved", ["model.gguf", "model.safetensors", "model.NPZ"])
def test_its_own_output_samples_and_trains_further(file, capsys, saved):
    output(capsys, main, file, *SMALL, "--steps=200", "--lr=0.02", "--chars=0", "-o", saved)
    assert output(capsys, main, "--load", saved, "--chars=27", "--temperature=0", "--prompt=é 猫") == f"{LINE * 3}\n"
    further = output(capsys, main, file, "--load", saved, "--window=12", "--steps=1", "--lr=1e-6")
    assert float(re.search(r"val_loss=([\d.]+)", further)[1]) < 0.2
    assert "give --load" in refusal(capsys, main, saved)
    file.write_text("Q" * 200)
    assert "'Q', which model" in refusal(capsys, main, file, "--load", saved)
    gl.save(saved, {}, {"general.architecture": "other"})
    assert "not a char-lstm model" in refusal(capsys, main, "--load", saved)
