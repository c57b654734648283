"""More rows of the table in `moved.py`."""

MOVED = {
    # Modules, and the names in them
    "data.cache:AFTER_THE_CACHE": "_compat.data_names:AFTER_THE_CACHE",
    "data.formats_text:BYTE_ORDER_MARKS": "_compat.data_names:BYTE_ORDER_MARKS",
    "data.formats_text:encoding_of": "general_util.text:encoding_of",
    "data.spans": "data.tokenization.text_encoder",
    "data.spans:SpanFinder": "_compat.data_names:SpanFinder",
    # Members
    # Keywords
}
