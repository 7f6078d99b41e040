# Waits for the other nodes, between setup and command. Set above: gpusched_token and _wait_s.

if gpusched_python=$(command -v python3 || command -v python); then
    gpusched_interface=$("$gpusched_python" -I "$GPUSCHED_ORDER_DIR/run/rendezvous.py" \
        "$gpusched_token" "$gpusched_wait_s" "$GPUSCHED_ORDER_DIR/run/unreached") || exit
    if [ -n "$gpusched_interface" ]; then
        export NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-=$gpusched_interface}"
        export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-$gpusched_interface}"
    fi
else
    echo "gpusched: this machine has no Python, so it starts without waiting for the others" >&2
fi
