# Prepares a rented virtual machine, as its login user. Every function is safe to repeat.
# Set above: disk_kb; and for a container label, image, registry, user and gpus.

shared=$HOME/.gpusched
sudo=
sudo -n true 2>/dev/null && sudo='sudo -n'

# Downloaded models and data sets go to ~/.cache, so it follows the work folders.
move_cache='[ -L "$HOME/.cache" ] || {
    mkdir -p "$HOME/.cache" && mv "$HOME/.cache" "$HOME/.gpusched/.cache" &&
    ln -s .gpusched/.cache "$HOME/.cache"
} || :'

# Where the home's disk is too small, makes $shared a link to the disk with the most room.
# If that fails, the probe finds too little room and gives the machine up.
use_largest_disk() {
    [ ! -e "$shared" ] || return 0
    free_kb=$(df -Pk "$HOME" | awk 'NR == 2 { print $4 }')
    [ "$free_kb" -lt "$disk_kb" ] || return 0
    largest=$(df -Pk | awk -v most="$free_kb" '
        $1 ~ /^\/dev\// && $4 + 0 > most + 0 { most = $4; sub(/^[^%]*% +/, ""); mount = $0 }
        END { print mount }')
    [ -n "$largest" ] || return 0
    $sudo install -d -m 700 -o "$(id -u)" "$largest/gpusched" && ln -s "$largest/gpusched" "$shared"
}

prepare_host() {
    use_largest_disk
    [ ! -L "$shared" ] || sh -c "$move_cache"
}

# Not all GPU system images come with Docker.
install_docker() {
    apt="$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qy -o DPkg::Lock::Timeout=300"
    $apt update || :
    # First, since Docker looks for the toolkit when it starts.
    [ -z "$gpus" ] || command -v nvidia-ctk || $apt install nvidia-container-toolkit || return
    $apt install docker.io
}

# The login is kept in a folder that the container cannot see, and only for the pull.
pull() {
    rm -rf "$state/login"
    mkdir "$state/login" && echo '{}' >"$state/login/config.json" || return
    docker="$sudo docker --config"
    if [ -n "$user" ]; then
        printf %s "$password" |
            $docker "$state/login" login --username "$user" --password-stdin ${registry:+"$registry"}
    fi && $docker "$state/login" pull --quiet -- "$image"
    pulled=$?
    rm -rf "$state/login" && return "$pulled"
}

# As on the container markets, the job is root and the image's entrypoint does not run.
# Process 1 is a shell that waits, and thereby reaps the orphans.
create_container() {
    set -- ${gpus:+--gpus all}
    # Without its devices named, a container loses its GPUs when systemd reloads.
    for device in /dev/nvidia* /dev/kfd /dev/dri/* /dev/infiniband/*; do
        [ ! -c "$device" ] || set -- "$@" --device "$device"
    done
    $sudo docker run --detach --name "$label" --restart always --no-healthcheck "$@" \
        --network host --ipc host --ulimit memlock=-1 \
        --user 0:0 --env HOME=/root --volume "$shared:/root/.gpusched" \
        --entrypoint sh -- "$image" -c 'while :; do sleep 3600 & wait; done'
}

# Only the errors of the last stage explain a failure.
begin() {
    stage=$1
    exec 2>"$state/errors"
}

prepare_container() {
    begin docker
    { command -v docker || install_docker; } && $sudo docker version || return
    begin pull
    pull || return
    use_largest_disk
    begin start
    mkdir -p "$shared" || return
    $sudo docker start "$label" 2>/dev/null || create_container || return
    [ -L "$shared" ] || move_cache=:
    $sudo docker exec "$label" sh -c "$move_cache" || { $sudo docker logs "$label"; return 1; }
}

is_preparing() {
    read -r worker worker_boot <"$state/worker" && [ "$worker_boot" = "$boot" ] && kill -0 "$worker"
} 2>/dev/null

# A pull takes minutes, so it runs in the background. Prints "ready [sudo]", "working", or
# "failed STAGE TRIES" and the error; the next call then tries again. The password is on the input.
poll_container() {
    password=$(cat)
    state=$HOME/.gpusched-setup/$label
    boot=$(cat /proc/sys/kernel/random/boot_id 2>/dev/null)
    (umask 077 && mkdir -p "$state") || return
    if ! is_preparing && [ ! -e "$state/outcome" ]; then
        echo >>"$state/tries"
        (
            trap '' HUP
            prepare_container && stage=ready
            echo "$stage" >"$state/outcome.new" && mv "$state/outcome.new" "$state/outcome"
        ) </dev/null >/dev/null 2>&1 &
        echo "$! $boot" >"$state/worker"
    fi
    naps=0
    while [ ! -e "$state/outcome" ] && [ $((naps += 1)) -le 20 ]; do sleep 0.05; done
    if ! { read -r outcome <"$state/outcome"; } 2>/dev/null; then
        echo working
    elif [ "$outcome" = ready ]; then
        echo "ready${sudo:+ sudo}"
    else
        echo failed "$outcome" $(wc -l <"$state/tries")
        tail -c 2000 "$state/errors"
        rm -f "$state/outcome" "$state/worker"
    fi
}
