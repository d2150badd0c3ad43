"""Post-training quantization to INT8, as Q/DQ nodes. `quantize.quantize` is the entry point."""
