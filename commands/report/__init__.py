"""`pipetune report`: a run's charts and sample answers in one HTML file."""
