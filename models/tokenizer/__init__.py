"""The model's tokenizer, with added tokens, end tokens and the files that save them."""
