"""What is known of a model from its config alone: its family, its sizes and its parameters' names."""
