"""S3, the Hugging Face hub and EC2's instance metadata, with one retry and one download cache."""
