"""The layouts of image corpora."""
