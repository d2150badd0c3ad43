"""TensorRT plugins for deformable convolution and attention: the device side."""
