"""`pipetune train`. Its ranks run trainer_pipe.py."""
