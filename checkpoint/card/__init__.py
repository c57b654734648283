"""The model card of final/ and of exports."""
