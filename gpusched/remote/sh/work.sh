# A job's work folder has one path, $place/work, on all its attempts, since programs store that path
# in their checkpoints. The order that holds it has a file LABEL.order there, and a link at run/work.
# Runs in an order's folder, with $label set. Needs processes.sh.

# Moves the work folder back to run/work. Of two callers, only one can remove the file.
release_place() {
    [ -h run/work ] && held=$(readlink run/work) || return 0
    held=${held#../}
    held=${held%/work}
    rm "$held/$label.order" 2>/dev/null || return 0
    rm run/work
    [ ! -e "$held/work" ] || mv "$held/work" run/work || return
    rm -rf "$held"
}

# Fails unless it is certain that none of the holder's processes can write there any more.
evict() (
    label=${1##*/}
    label=${label%.order}
    read -r its_attempt its_host <"$1" || exit
    if [ ! -d "../$label" ]; then
        rm "$1" && rm -rf "$place"
        exit
    fi
    cd "../$label" && [ "$its_attempt" -le "$attempt" ] && true >>stop || exit
    if [ "$its_host" = "$(uname -n)" ]; then
        runner_alive
        find_group
        kill_members || exit
    else
        read -r _ _ _ its_clear _ <exit && [ "$its_clear" = 1 ] || exit
    fi
    release_place
)

hold_place() { echo "$attempt $(uname -n)" >"$place/$label.order"; }

# Where the path cannot be had, the work folder stays where it is and $place is emptied.
take_place() {
    tries=0
    until mkdir -m 700 "$place"; do
        if [ ! -d "$place" ] || [ -e stop ] || [ $((tries += 1)) -gt "$place_tries" ]; then
            echo "gpusched: this attempt works in another folder, as ${place#../} is not free" >>log
            place=
            return
        fi
        evict "$place"/*.order || sleep 1
    done
    if hold_place && ln -s "../$place/work" run/link && mv run/work "$place/work"; then
        mv run/link run/work
    else
        rm -rf "$place"
        place=
    fi
}
