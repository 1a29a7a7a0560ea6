"""Load a trained model, and export it."""
