"""All that the trainer asks of data: batches, their order, and loading them."""
