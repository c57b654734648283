"""Fine-tune Hugging Face language models with DeepSpeed pipeline parallelism."""

from ._compat.importer import install

install()
