"""More rows of the table in `moved.py`."""

MOVED = {
    # Modules, and the names in them
    "data.cache:AFTER_THE_CACHE": "_compat.data_names:AFTER_THE_CACHE",
    "data.chat:TEMPLATE_DATE": "data.chat.rendering:TEMPLATE_DATE",
    "data.chat:Unskippable": "data.formats.rows:Unskippable",
    "data.dataset:NOTES": "data.tokenization.stats:NOTES",
    "data.encoding:Example": "data.tokenization.text_encoder:Example",
    "data.encoding:MAX_REMARKS": "data.tokenization.stats:MAX_REMARKS",
    "data.encoding:Settings": "data.tokenization.settings:Settings",
    "data.encoding:Tally": "data.tokenization.stats:RowStats",
    "data.formats_text:BYTE_ORDER_MARKS": "_compat.data_names:BYTE_ORDER_MARKS",
    "data.formats_text:encoding_of": "general_util.text:encoding_of",
    "data.randomness": "general_util.seeding",
    "data.shapes:IGNORE": "data.schema.token_rows:IGNORE",
    "data.shapes:ROLES": "data.schema.messages:ROLES",
    "data.shapes:Tokens": "data.schema.token_rows:Tokens",
    "data.sources:Decimal": "data.formats.rows:Decimal",
    "data.sources:MAX_NESTING": "data.formats.rows:MAX_NESTING",
    "data.sources:MAX_ROW_CHARACTERS": "data.formats.rows:MAX_ROW_CHARACTERS",
    "data.sources:parse_row": "data.formats.rows:parse_row",
    "data.spans": "data.tokenization.text_encoder",
    "data.spans:SpanFinder": "_compat.data_names:SpanFinder",
    "general_util.metrics:WandbRun": "general_util.tracking.wandb_sink:WandbRun",
    "models.remote:UNREACHABLE": "general_util.remote.hub:UNREACHABLE",
    "models.remote:is_hub_id": "general_util.remote.hub:is_hub_id",
    # Members
    # Keywords
}
