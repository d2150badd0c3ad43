"""Shape inference: the type, symbolic shape and, where it is known, value of each tensor."""
