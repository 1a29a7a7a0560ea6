"""The device, the processes of a run, and the model under DDP, FSDP2 or the compiler."""
