"""`doctor --rent`: a trial is one small job that proves a market with one real rental."""
