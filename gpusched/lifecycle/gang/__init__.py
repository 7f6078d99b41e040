"""Jobs on several nodes.

Each node is an order, with its own machine, steps and bill. The nodes decide from each other's
rows, so a lost message only delays them. Rank 0 is bought first, stores the checkpoint, and is
closed last: it then merges the outputs and frees the job.
"""
