"""These tests run on an emulated GPU or, with GRADLOOM_TEST_GPU=1, on a real one."""

import os

import pytest


class RealGpu:
    """It needs no rehearsal."""

    def rehearse(self, function):
        pass


def _is_real():
    return os.environ.get("GRADLOOM_TEST_GPU") == "1"


@pytest.fixture
def emulated_gpu(monkeypatch):
    pytest.importorskip("cupy")
    from support.emulator import EmulatedGpu

    return EmulatedGpu().install(monkeypatch)


@pytest.fixture
def gpu(request):
    """After a test, checks the guards around the memory and that NVRTC takes each kernel that the test used."""
    device = RealGpu() if _is_real() else request.getfixturevalue("emulated_gpu")
    yield device
    if not _is_real():
        device.check_guards()
        device.check_syntax()


@pytest.fixture
def real_gpu():
    if not _is_real():
        pytest.skip("needs a GPU: run make test-gpu")


@pytest.fixture
def is_real():
    return _is_real()
