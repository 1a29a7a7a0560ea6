"""The step guard: what happens to each step, in our loop or in any other."""
