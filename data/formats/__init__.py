"""File formats: detecting a file's format, and streaming its rows as JSON text, with one reader for each format."""
