"""Find what is to blame for a step that is not finite, and word it."""
