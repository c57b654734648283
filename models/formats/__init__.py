"""How a weight is held: plain, beside the others of its matmul, or in 4 bits."""
