"""What people see of a run: the console, the log, metrics, TensorBoard, W&B and report.html."""
