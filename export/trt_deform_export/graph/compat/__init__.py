"""Fitting a graph to the TensorRT of a JetPack."""
