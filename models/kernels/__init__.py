"""Functions of tensors, outside autograd: Triton and library kernels beside their plain formulas, and their trials."""
