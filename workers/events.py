"""Task events, which are all that Flower knows of a step."""

from celery.events.dispatcher import EventDispatcher


class Dispatcher(EventDispatcher):  # type: ignore[misc]
    """Celery's clears its buffer after publishing, with all that other threads added meanwhile."""

    def flush(self, errors: bool = True, groups: bool = True) -> None:
        super().flush(errors, groups=False)
        if not groups:
            return
        with self.mutex:
            for group, buffered in list(self._group_buffer.items()):
                if batch := buffered[:]:
                    del buffered[: len(batch)]
                    self._publish(batch, self.producer, f"{group}.multi")
