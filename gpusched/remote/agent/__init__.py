"""The agent: a program that moves a job's data between its machine and a bucket, by signed URLs.

`client`, `bundle` and `inbox` are the worker's side. The other modules run on the machine, with
only the standard library of Python 3.10.
"""
