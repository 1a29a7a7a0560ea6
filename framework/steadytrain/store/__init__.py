"""What runs keep on disk: weights, checkpoints, incidents, and the folder that holds them."""
