"""Finding the nodes that must stay FP32."""
