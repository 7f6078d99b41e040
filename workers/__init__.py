"""The Celery tasks and the beat schedule. `python -m workers ROLE` starts one process."""
