#!/bin/sh
# Runs a command with the two URLs that Procfile platforms set under their own names.
export GPUSCHED_DATABASE_URL="${GPUSCHED_DATABASE_URL:-$DATABASE_URL}"
export GPUSCHED_BROKER_URL="${GPUSCHED_BROKER_URL:-$REDIS_URL}"
exec "$@"
