"""Writing a checkpoint from all ranks, uploading it, and pruning older ones."""
