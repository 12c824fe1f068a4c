"""The PyTorch backend: fast on a CPU, and portable to any device that has `embedding_bag`."""
