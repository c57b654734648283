"""From rows to token ids and labels, in worker processes."""
