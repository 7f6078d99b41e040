#!/bin/sh
# Runs a command with what Procfile platforms set under their own names.
export GPUSCHED_DATABASE_URL="${GPUSCHED_DATABASE_URL:-$DATABASE_URL}"
export GPUSCHED_BROKER_URL="${GPUSCHED_BROKER_URL:-$REDIS_URL}"
export GPUSCHED_WEB_PORT="${GPUSCHED_WEB_PORT:-$PORT}"

# honcho has no release phase: it starts every line at once, and stops all when one ends.
case $HONCHO_PROCESS_NAME in
release.*) "$@" && exec sleep 2147483647 || exit ;;
worker.* | beat.*) gpusched migrate >/dev/null || exit ;;
esac
exec "$@"
