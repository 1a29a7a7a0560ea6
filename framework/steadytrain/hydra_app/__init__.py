"""`steadytrain train` as a Hydra application: its launchers and sweepers run the jobs."""
