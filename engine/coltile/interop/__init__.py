"""Hand-offs to trainers. Each module needs the extra of its name."""
