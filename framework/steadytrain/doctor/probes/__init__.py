"""Look for faults that leave a step finite."""
