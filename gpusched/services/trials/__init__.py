"""`doctor --rent`: a trial is one small job that tests a market with one real rental."""
