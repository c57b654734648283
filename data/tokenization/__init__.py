"""Tokenisation: rows become token ids and labels, in worker processes if the data is large."""
