"""Passes that keep what a graph computes, and change its form, opset or types."""
