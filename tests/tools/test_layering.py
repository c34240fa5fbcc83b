"""The check that each layer uses only those above it."""

import pytest

from tools.check_layers import faults


@pytest.mark.parametrize(
    ("file", "line", "is_fault"),
    [
        ("cpp/gradloom/plan/a.cpp", '#include "gradloom/passes/steps.h"', False),
        ("cpp/gradloom/passes/a.cpp", '#include "gradloom/plan/plan.h"', True),
        ("cpp/gradloom/core/a.h", '#include "../ops/views.h"', True),
        ("cpp/gradloom/backends/cpu/a.cpp", '#include "gradloom/gradloom.h"', True),
        ("cpp/gradloom/backends/cpu/a.cpp", "#include <pybind11/pybind11.h>", True),
        ("cpp/gradloom/bindings/a.cpp", "#include <pybind11/pybind11.h>", False),
        ("cpp/gradloom/bindings/a.h", "#include <unistd.h>", True),
        ("cpp/gradloom/core/system.h", "#include <windows.h>", True),
        ("cpp/gradloom/core/system.cpp", "#include <sys/mman.h>", False),
        ("cpp/gradloom/core/a.cpp", "#include <string_view>", False),
        ("cpp/gradloom/extras/a.cpp", "", True),
        ("python/gradloom/data.py", "import gradloom_examples.mnist", True),
        ("python/gradloom/extras.py", "", True),
        ("tests/ops/test_a.py", "from test_b import helper", True),
        ("tests/ops/test_a.py", "from support.layouts import stored_as", False),
        ("examples/a.py", "from gradloom import nn", False),
        ("examples/a.py", "from gradloom import _core", True),
        ("examples/a.py", "import gradloom._files", True),
    ],
)
def test_planted_faults_are_found(tmp_path, file, line, is_fault):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(line + "\n")
    assert len(list(faults(tmp_path))) == is_fault


MODULES = ["__init__", "optim", "nn/__init__", "nn/a", "nn/b", "nn/c", "nn/inner/__init__", "nn/inner/d"]


@pytest.mark.parametrize(
    ("sources", "fault"),
    [
        ({"nn/a": "from ..optim import SGD", "nn/b": "from . import a", "nn/__init__": "from .b import B"}, None),
        ({"optim": "from .nn.a import A"}, "optim may not import gradloom.nn.a"),
        ({"optim": "def f():\n    from . import nn"}, "optim may not import gradloom.nn"),
        ({"optim": "if TYPE_CHECKING:\n    import gradloom.nn"}, "optim may not import gradloom.nn"),
        ({"nn/a": "from .. import relu"}, "nn may not import gradloom"),
        ({"nn/a": "from . import b", "nn/b": "from .c import C", "nn/c": "def f():\n    from .a import A"}, "circle"),
        ({"nn/a": "from .b import B", "nn/b": "if TYPE_CHECKING:\n    from gradloom.nn.a import A"}, "circle"),
        ({"nn/__init__": "from .a import A", "nn/a": "from . import Module"}, "circle"),
        ({"nn/a": "from .inner.d import D", "nn/inner/__init__": "from ..a import A"}, "circle"),
    ],
)
def test_python_imports_point_one_way(tmp_path, sources, fault):
    for module in MODULES:
        file = tmp_path / "python" / "gradloom" / f"{module}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(sources.get(module, ""))
    assert [fault in found for found in faults(tmp_path)] == ([True] if fault else [])
