"""From a file's bytes to rows, one reader for each file format."""
