"""PyTorch models and ONNX files to ONNX with plugin nodes: the workstation side."""
