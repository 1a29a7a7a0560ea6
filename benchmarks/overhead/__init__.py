"""What the guard, the flags, the doctor and checkpoints cost."""
