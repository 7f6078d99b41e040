"""What the tasks do: one file for each step of an order, and for each periodic duty."""
