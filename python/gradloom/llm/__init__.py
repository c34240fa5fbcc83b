"""Language models: Llama, Qwen and Gemma, from GGUF files and Hugging Face folders."""
