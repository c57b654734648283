"""The data pipeline: it turns users' files into packed micro-batches of token ids and labels.

A row passes through `sources` (find the files), `formats` (read them), `schema` (recognise the row's fields), `chat`
(render the template) and `tokenization`, into the token cache in `cache`. `dataset` opens that cache, with `mixing` and
`packing`, and `batches` makes each step's micro-batches.
"""
