"""`make gpu-check`: the GPU tests, each recipe, and the races, on this machine's GPU."""
