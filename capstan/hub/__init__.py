"""What `capstan export` puts into a Hugging Face model folder."""
