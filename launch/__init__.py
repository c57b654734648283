"""Starting ranks on one host or many, and watching them until the job ends."""
