"""What a plan does to each batch that its source gives."""
