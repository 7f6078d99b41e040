#!/bin/sh
# Installs the servers that the tests start, where it can: as root on Debian.
# Elsewhere each test that lacks one is skipped with its name, or fails when CI=true.
set -eu
packages="redis-server postgresql openssh-server openssh-client iproute2 munge slurmctld slurmd
    slurm-client gridengine-master gridengine-exec gridengine-client chromium systemd curl
    prometheus sqlite3 busybox-static tcsh procps podman runc git locales caddy"

# Debian has no kustomize, SeaweedFS or Kubernetes server, and only Compose 1.
tools="$(cd "$(dirname "$0")/.." && pwd)/.venv-tools"
programs="kustomize docker-compose weed etcd kube-apiserver kube-scheduler kubectl"
if ! (cd "$tools/bin" && ls $programs) >/dev/null 2>&1; then
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$tools" -c conda-forge \
            kustomize docker-compose seaweedfs \
            etcd kubernetes-server=1.34 kubernetes-client=1.34
    else
        echo "No micromamba: tests look for these on PATH: $programs"
    fi
fi

if ! command -v dpkg-query >/dev/null; then
    echo "Not Debian: tests that need a missing server are skipped. They use:" $packages
    exit
fi
missing=
for package in $packages; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0
if [ "$(id -u)" != 0 ]; then
    echo "Tests that need these are skipped; as root, apt-get install$missing"
    exit
fi

# The packages must not start their own daemons: Grid Engine's listen to everyone.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
