"""The numbers that a job reports about itself. These modules do no input or output."""
