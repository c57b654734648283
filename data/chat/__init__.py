"""Rendering a conversation with the chat template, so that each reply is whole and can be found."""
