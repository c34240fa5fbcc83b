"""`gradloom generate`, `chat` and `perplexity`."""

import io
import signal
import subprocess
import sys

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom._cli import main
from support.decoders import logits_of, reference, write_gguf

GREEDY = ["--temperature", "0", "--max-tokens", "8", "--exact"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(write_gguf(tmp_path_factory.mktemp("model") / "model.gguf", reference("llama")))


@pytest.fixture(scope="module")
def model(path):
    return gl.llm.load(gl.Context(), path)


def reply(model, prompt):
    return "".join(model.generate(prompt, 8, 0))


def said(role, content):
    return {"role": role, "content": content}


def test_generate_prints_only_the_reply(path, model, capsys):
    for options, prompt in [
        ([], "Hi"),
        (["--chat"], [said("user", "Hi")]),
        (["--system", "Be brief"], [said("system", "Be brief"), said("user", "Hi")]),
    ]:
        assert main(["generate", path, "Hi", *GREEDY, *options]) == 0
        assert capsys.readouterr() == (reply(model, prompt) + "\n", "")


def test_sampling_flags_reach_the_sampler(path, model, capsys):
    options = {
        "max_tokens": 30,
        "temperature": 2,
        "top_k": 9,
        "top_p": 0.8,
        "min_p": 0.2,
        "repeat_penalty": 3,
        "seed": 5,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["generate", path, "Hi", "--exact", *flags]) == 0
    assert capsys.readouterr().out == "".join(model.generate("Hi", **options)) + "\n"


def test_chat_remembers_the_talk_and_ends_with_the_input(path, model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\n\nTwo\n"))
    assert main(["chat", path, *GREEDY]) == 0
    first = reply(model, [said("user", "One")])
    second = reply(model, [said("user", "One"), said("assistant", first), said("user", "Two")])
    assert capsys.readouterr() == (f"{first}\n{second}\n", "")


def test_pipes_hold_utf8_whatever_their_code_page(path, monkeypatch):
    monkeypatch.setattr(gl.llm.LanguageModel, "generate", lambda model, prompt, **_: [prompt[0], "重"])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é!".encode()), "cp1252"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert main(["generate", path, "-"]) == 0
    assert written.getvalue().decode() == "é重\n"


def test_at_a_terminal_a_chat_outlives_a_message_that_is_too_long(path, model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO("a" * 400 + "\nOne\n"))
    typed.isatty = lambda: True
    assert main(["chat", path, *GREEDY]) == 0
    out, err = capsys.readouterr()
    assert out == reply(model, [said("user", "One")]) + "\n" and "do not fit in the context of 320" in err


def test_at_a_terminal_an_interrupt_ends_only_the_reply(path, capsys, monkeypatch):
    def generate(model, messages, **_):
        yield str(len(messages))
        yield messages[-2]["content"] if len(messages) > 1 else signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(gl.llm.LanguageModel, "generate", generate)
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO("One\nTwo\n"))
    typed.isatty = lambda: True
    assert main(["chat", path]) == 0
    assert capsys.readouterr().out == "1\n31\n"


def test_perplexity_scores_the_second_half_of_each_chunk(path, model, tmp_path, capsys):
    (file := tmp_path / "text.txt").write_text(text := "A quick brown fox. <|im_end|> " * 4)
    chunks = np.reshape(model.tokenizer.encode(text, special=False)[:96], (3, 32))
    chunks[:, 0] = model.tokenizer.bos_id
    logits = torch.tensor(logits_of(reference("llama"), chunks)[:, 16:-1])
    expected = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(chunks[:, 17:])).exp().item()
    assert main(["perplexity", path, str(file), "--context", "32", "--chunks", "3", "--exact"]) == 0
    assert float(capsys.readouterr().out.removeprefix("perplexity=")) == pytest.approx(expected, rel=1e-4)
    assert main(["perplexity", path, str(file), "--context", "200"]) == 1
    assert "121 tokens, and one chunk needs 200" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--context", "3"], "6 tokens do not fit in the context of 3"), (["--temperature", "-1"], "temperature must")],
)
def test_an_error_is_one_line(path, capsys, options, message):
    assert main(["generate", path, "Hello", *options]) == 1
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_being_cut_off_is_quiet(path, ending):
    command = [sys.executable, "-m", "gradloom", "chat", path, *GREEDY]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, bufsize=0) as process:
        process.stdin.write(b"One\n")
        process.stdout.readline()
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(b"Two\n")
        assert (process.wait(60), process.stderr.read()) == (130 if ending == "interrupt" else 141, b"")


def test_generate_imports_only_what_it_needs(path):
    script = (
        f"import sys, gradloom._cli as c; c.main(['generate', {path!r}, 'Hi', '--max-tokens=0']); print(*sys.modules)"
    )
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    unneeded = {"huggingface_hub", "jinja2", "gguf", "ml_dtypes", "numpy.random", "torch", "tqdm"}
    assert "tokenizers" in imported and not unneeded & set(imported)
