"""Whole detectors: frames in, boxes out, and how right the boxes are."""
