import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets, which are not part of the project."""
    if not os.environ.get("GRADLOOM_DATA"):
        pytest.skip("GRADLOOM_DATA does not name the folder of real data")
    return Path(os.environ["GRADLOOM_DATA"])
