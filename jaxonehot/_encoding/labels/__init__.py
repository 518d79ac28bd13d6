"""An import path that pickles name. The code is in `jaxonehot._labels`."""
