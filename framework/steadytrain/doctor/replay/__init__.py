"""Run a step again, in any arithmetic and on any of its samples, and leave no trace."""
