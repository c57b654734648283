"""Matmuls and element-wise kernels, and the code that puts them into a layer."""
