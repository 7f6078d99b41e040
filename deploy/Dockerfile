# From the repository's root: docker build -f deploy/Dockerfile -t localhost/gpusched .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY docs/jobs.md docs/
COPY gpusched gpusched
COPY hydra_plugins hydra_plugins
COPY workers workers
COPY alembic alembic
RUN python -m venv /opt/gpusched \
    && /opt/gpusched/bin/pip install --no-cache-dir -c constraints.txt ".[aws,gcp,s3]"

FROM python:3.11-slim-bookworm
# ssh refuses to run for a user id that has no name.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/gpusched gpusched \
    && install -d -o gpusched -g gpusched -m 700 /var/lib/gpusched /var/lib/gpusched-artifacts
COPY --from=build /opt/gpusched /opt/gpusched
ENV PATH=/opt/gpusched/bin:$PATH GPUSCHED_HOME=/var/lib/gpusched
USER 10001:10001
WORKDIR /var/lib/gpusched
# tini collects the SSH connections that outlive their step.
ENTRYPOINT ["tini", "--", "gpusched"]
CMD ["worker"]
