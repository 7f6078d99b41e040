"""Log lines of the long-running processes, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

IDS = ("job_id", "order_id")


def _ids(record: logging.LogRecord) -> dict[str, str]:
    return {name: getattr(record, name) for name in IDS if hasattr(record, name)}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_ids(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name[:-3]}={value}" for name, value in _ids(record).items())
        return f"{self.formatTime(record)} {record.levelname}{ids} {record.message}"


def configure(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("gpusched", "workers"):
        logging.getLogger(name).setLevel(logging.INFO)
