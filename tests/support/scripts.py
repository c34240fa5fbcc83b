"""Running code in an interpreter of its own."""

import subprocess
import sys


def run_script(script):
    """The words that it prints. It must end well, and print no error."""
    source = f"import numpy as np, gradloom as gl\n{script}"
    finished = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.split()
