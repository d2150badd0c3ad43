"""BEVFormer and its descendants, such as MapTR."""
