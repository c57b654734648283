"""What a row's fields mean: recognising its shape, and reading it as a conversation, a text or tokens."""
