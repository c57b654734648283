"""Row schemas: recognising a row's shape by its fields, and reading it as a conversation, a text or token ids."""
