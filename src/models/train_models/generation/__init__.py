"""Generate text with a model as it is built for training, under the same parallel layout."""
