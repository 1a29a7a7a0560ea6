"""The loop, the step, and the parts of a run that they drive."""
