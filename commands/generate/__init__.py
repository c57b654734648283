"""`pipetune generate`: answering prompts with a model that is spread over the stages."""
