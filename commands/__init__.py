"""The `pipetune` command: each subcommand's options, its output, and what its ranks run."""
