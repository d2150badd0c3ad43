"""Chains of row-wise layers as plugin nodes.

`row_wise` reads a node as `values`, which `program` writes as the plugin's steps. `grouping` finds
the nodes that can share a launch, and `fuse` replaces them.
"""
