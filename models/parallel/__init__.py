"""What layers do together with other ranks: tensor parallelism, and context parallelism."""
