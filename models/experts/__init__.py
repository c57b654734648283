"""Mixtures of experts: their matmuls, the tokens' way to them and back, and the routers' balance."""
