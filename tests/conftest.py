import os
import signal
from pathlib import Path

import pytest

# A background job inherits Ctrl-C as ignored, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets, which are not part of the project."""
    if not os.environ.get("GRADLOOM_DATA"):
        pytest.skip("GRADLOOM_DATA does not name the folder of real data")
    return Path(os.environ["GRADLOOM_DATA"])
