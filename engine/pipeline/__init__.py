"""One rank's stage: its layers, its data, and the running of its passes."""
