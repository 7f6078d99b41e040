"""Finding the finished saves in a running job's checkpoint folder, and storing them."""
