"""Composition and validation. Hydra only composes; pydantic checks the result."""
