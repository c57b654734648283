"""Chat templates: rendering a conversation, locating its replies, and checking that the template omits nothing."""
