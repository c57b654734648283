"""Utilities for all other packages: settings, errors, the console, remote files, metrics and collectives."""
