"""What early stopping saves on a real sweep."""
