"""From a position in the data to one replica's micro-batches."""
