"""Meters what machines cost, and reserves money from budgets."""
