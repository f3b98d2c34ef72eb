"""What the hand-offs to all trainers share."""
