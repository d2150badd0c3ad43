"""The native plugin library: compiling it, calling it, and registering it with TensorRT."""
