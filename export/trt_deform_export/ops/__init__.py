"""The operators in PyTorch, and their export as plugin nodes."""
