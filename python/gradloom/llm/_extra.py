"""The packages of the `llm` extra, which are imported when they are first needed."""

import importlib
from typing import Any


def required(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"this needs the package {package}: pip install 'gradloom[llm]'") from error
