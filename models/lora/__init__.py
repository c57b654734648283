"""LoRA: an adapter's parameters, its linear layer, and peft's files."""
