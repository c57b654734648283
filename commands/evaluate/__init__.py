"""`pipetune eval`: scoring a model, or each checkpoint of a run."""
