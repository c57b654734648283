"""The stored format: file names, manifest and lineage, and reading and writing single files."""
