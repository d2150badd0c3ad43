"""Two small detectors of blood cells, trained on BCCD; docs/performance.md describes them."""
