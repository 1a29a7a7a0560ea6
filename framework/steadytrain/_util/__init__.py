"""Plumbing that knows nothing of training: paths, files, text, seeds, signals and tensors."""
