"""Search for the cheapest flags that cure a step, and prove them by replay."""
