"""What a run minimises: one `Objective` for each value of the `objective` setting."""
