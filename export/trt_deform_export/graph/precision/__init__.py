"""Mixed precision: pinning to FP32 the nodes that FP16 would ruin, and converting the rest."""
