"""Language models: Llama, Qwen and Gemma, from GGUF files and Hugging Face folders."""

from ._convert import convert
from ._finetune import finetune
from ._model import LanguageModel, load
from ._perplexity import perplexities
from ._session import Session

__all__ = ["LanguageModel", "Session", "convert", "finetune", "load", "perplexities"]
