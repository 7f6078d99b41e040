"""Takes each order from its purchase to its booked cost, one leased step at a time."""
