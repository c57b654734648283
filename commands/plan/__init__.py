"""`pipetune plan`: comparing layouts before any launch."""
