"""From a PyTorch model to a graph that has been checked against it."""
