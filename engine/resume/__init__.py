"""Whether a run may go on from a checkpoint, and with what state."""
