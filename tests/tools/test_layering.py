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
        ("cpp/gradloom/extras/a.cpp", "", True),
        ("python/gradloom/a.py", "import gradloom_examples.mnist", True),
        ("examples/a.py", "from gradloom import nn", False),
        ("examples/a.py", "from gradloom import _core", True),
        ("examples/a.py", "import gradloom._files", True),
    ],
)
def test_planted_faults_are_found(tmp_path, file, line, is_fault):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(line + "\n")
    assert len(list(faults(tmp_path))) == is_fault
