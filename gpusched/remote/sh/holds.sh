# A rental ends itself only when nothing holds it. A hold is a file with the time at which it runs
# out. Runs in an order's folder. Needs processes.sh.

# Holds the machine in the name $1, for $2 seconds.
hold() {
    [ -d ../holds ] || mkdir ../holds
    clock
    [ -n "${boot-}" ] || this_boot
    printf '%-99s\n' "$((now + $2 * 100)) $boot" 1<>"../holds/$1"
}

is_held() {
    clock
    for holder in ../holds/*; do
        { read -r held_until held_boot <"$holder"; } 2>/dev/null || continue
        [ "$held_boot" != "$boot" ] || [ "$held_until" -le "$now" ] || return 0
    done
    false
}

# The dead-man switch writes `ending` and then looks for holds. This does the reverse.
take_hold() {
    hold "$@" || exit
    [ ! -e ../holds/ending ] || { echo "the machine is ending itself" >&2; exit 1; }
}
