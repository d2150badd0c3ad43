"""Two small detectors of blood cells, trained on BCCD; docs/detectors.md describes them."""
