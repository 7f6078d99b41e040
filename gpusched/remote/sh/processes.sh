# Finding and ending an order's processes. Runs in the order's folder, with $label set.
# On Linux the common paths use builtins only, since a fork costs more than a trivial job.

suspects='/proc/[0-9]*/environ'

nap() { sleep 0.05 2>/dev/null || sleep 1; }

# Sets $now, in hundredths of a second.
clock() {
    if read -r now _ </proc/uptime; then
        now=$((${now%.*} * 100 + 1${now#*.} - 100))
    else
        now=$(($(date +%s) * 100))
    fi 2>/dev/null
}

# Sets $born to the start time of a live process, which tells it from a later one with its id.
# Where there is /proc, also sets $session.
birth() {
    born=
    if [ ! -r /proc/self/stat ]; then
        born=$(ps -o stat= -o lstart= -p "$1" | awk '$1 !~ /^Z/ { print $2 $3 $4 $5 $6 }')
    elif read -r fields <"/proc/$1/stat"; then
        set -- ${fields##*) }
        [ "$1" = Z ] || born=${20} session=$4
    fi 2>/dev/null
}

# Sets $boot, which changes when the machine or its container restarts.
this_boot() {
    boot=
    { read -r boot </proc/sys/kernel/random/boot_id; } 2>/dev/null
    birth 1
    boot=$boot.$born
}

# Also sets $runner and $mark, and fails while no runner has signed the claim.
runner_alive() {
    runner= mark=
    { read -r runner runner_born runner_boot <claim; } 2>/dev/null || return
    this_boot
    [ "$boot" = "$runner_boot" ] || return
    mark=$label:$runner:$runner_born:
    birth "$runner"
    [ "$born" = "$runner_born" ]
}

# Sets $group to the command's process group, unless that id may be another's by now.
find_group() {
    group=
    if [ ! -e exit ] && { read -r group group_born <run/group; } 2>/dev/null; then
        birth "$group"
        [ -z "$born" ] || [ "$born" = "$group_born" ] || group=
    fi
}

process_table() {
    if [ -r /proc/self/stat ]; then
        cat /proc/[0-9]*/stat | awk '{ id = $1; sub(/.*\) /, ""); print id, $2, $3, $1 }'
    else
        ps -A -o pid= -o ppid= -o pgid= -o stat=
    fi 2>/dev/null
}

# Sets $members: the command's process group, whatever carries its mark in the environment
# (which a new session does not shed), and their descendants. Fails if there are none.
find_members() {
    members=
    [ -n "$mark" ] || return
    # Not -F, with which BusyBox stops at the first NUL.
    marked=
    [ -z "$suspects" ] || marked=$(exec grep -ls "GPUSCHED_RUN=$mark" $suspects </dev/null)
    [ -n "$marked" ] || { [ -n "$group" ] && kill -0 "-$group" 2>/dev/null; } || return
    members=$(process_table | awk -v group="$group" -v marked="$(echo $marked)" '
        $4 !~ /^Z/ {
            parent[$1] = $2
            if ($3 == group || index(marked, "/" $1 "/")) ours[$1] = 1
        }
        END {
            do {
                grew = 0
                for (id in parent) if (!(id in ours) && parent[id] in ours) grew = ours[id] = 1
            } while (grew)
            for (id in ours) print id
        }')
    [ -n "$members" ]
}

# Fails if something outlives SIGKILL, such as a process stuck in a driver.
kill_members() {
    clock
    give_up=$((now + 1000))
    while find_members; do
        kill -KILL $members 2>/dev/null
        clock
        [ "$now" -lt "$give_up" ] || return
        nap
    done
    return 0
}
