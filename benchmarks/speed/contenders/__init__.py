"""The entrants of the races. Each runs in a process of its own."""
