"""Whole programs that use jaxonehot. Run one as `python -m examples.flights`."""
