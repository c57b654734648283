"""The subclass of DeepSpeed's engine: its config, its optimiser step and its state."""
