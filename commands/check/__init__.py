"""`pipetune check`: a short job that tries out the hosts, their links and S3."""
