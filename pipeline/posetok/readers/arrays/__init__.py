"""What the readers of array files share."""
