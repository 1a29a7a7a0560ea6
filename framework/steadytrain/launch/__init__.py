"""From overrides to a running job. The command, `train()` and a Hydra script all call `launch`."""
