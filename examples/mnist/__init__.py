"""ggml's MNIST example: the commands mnist-train, mnist-eval and mnist-web."""
