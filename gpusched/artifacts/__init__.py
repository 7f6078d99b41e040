"""The artifact store, its manifests, and snapshots of a job's inputs."""
