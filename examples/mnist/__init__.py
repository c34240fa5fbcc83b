"""ggml's MNIST example: the commands mnist-train and mnist-eval."""
