"""Trained models: their files, their forests, and scoring."""
