"""The settings of a run: their types, and reading them from YAML files and the command line."""
