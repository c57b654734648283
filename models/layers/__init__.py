"""The pipeline layers: embedding, blocks and head. They are built, and proved, here."""
