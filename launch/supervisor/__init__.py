"""The processes outside the ranks: the supervisor of a job, and its agent on each host."""
