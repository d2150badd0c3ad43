"""Post-training quantization to INT8, as Q/DQ nodes."""
