"""The Celery application, its embedded transport, and limits on how often work is sent."""
