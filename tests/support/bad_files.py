"""Reading a file that must be refused."""

import tracemalloc

import gradloom as gl
import pytest


def refusal(path, kind=ValueError):
    """The one line, naming the file, with which reading all of it fails. It may allocate little."""
    tracemalloc.start()
    try:
        with pytest.raises(kind) as caught:
            dict(gl.load(path))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    message = str(caught.value)
    assert str(path) in message and "\n" not in message
    return message.replace(str(path), "")
