"""What people see of a run: the console, the log, metrics and TensorBoard."""
