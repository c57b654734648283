"""Hardware: choosing and setting up a process's device, and the specifications of GPUs and AWS instances."""
