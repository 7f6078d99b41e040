# Stopping a command, so that its program can save. Needs processes.sh, and $job.

# Waits until the processes $2... are gone. Fails at the time $1, or when the order has ended.
await() {
    until=$1
    shift
    clock
    asked=$now
    for id; do
        while birth "$id"; [ -n "$born" ]; do
            clock
            [ ! -e ended ] && [ "$now" -lt "$until" ] && [ "$now" -lt "$deadline" ] || return
            if [ $((now - asked)) -lt 1000 ]; then nap; else sleep 1; fi
        done
    done
}

terminate() {
    kill -TERM "$@"
    kill -CONT "$@"
} 2>/dev/null

set_deadline() {
    clock
    deadline=$((now + $1 * 100))
}

# SIGTERM to all, and SIGKILL at $deadline. Fails if SIGKILL was needed.
end_members() {
    find_members || return 0
    terminate $members
    while await "$deadline" $members && [ "$now" -lt "$deadline" ]; do
        find_members || return 0
    done
    find_members || return 0
    kill_members || clear=0
    return 1
}

# Gives the members their parts, as lists of ids:
#   wrappers   shells that wait for a program
#   launchers  such as torchrun, which report the end of their workers
#   filters    later stages of a pipeline that have no handler, such as tee
#   programs   what is left. Their children are their own affair, as under `docker stop`
#   savers     the programs that may take a while
#   counted    those whose exit codes are the command's. $unhandled says that one has no handler
assign_parts() {
    wrappers= launchers= filters= programs= savers= counted= unhandled=
    find_members || return
    lines= streams=
    for id in $members; do
        lines="$lines /proc/$id/cmdline" streams="$streams /proc/$id/fd/[012]"
    done
    eval "$({ ls -l $streams; head -c 1000 /dev/null $lines | tr '\000' ' '; } | awk -v job="$job" '
        function give(part, id) { print part "=\"$" part " " id "\"" }
        function give_tree(part, id,    other) {
            give(part, id)
            for (other in parent) if (parent[other] == id) give_tree(part, other)
        }
        function visit(id, counts,    other, descends) {
            if (reads[id] in written && !handles[id] && !above_handler[id])
                return give_tree("filters", id)
            if (shell[id] && has_child[id] && (!handles[id] || above_handler[id])) {
                give("wrappers", id)
                descends = 1
            } else {
                descends = has_child[id] && (launcher[id] || !handles[id] && above_worker[id])
                if (descends) give("launchers", id)
                else if (shell[id]) give_tree("programs", id)
                else give("programs", id)
                if (!descends && (counts || handles[id])) give("savers", id)
                if (counts) {
                    ours[id] = descends || handles[id]
                    if (!background[id]) foreground = 1
                }
                counts = 0
            }
            if (descends) for (other in parent) if (parent[other] == id) visit(other, counts)
        }
        !named && $NF ~ /^pipe:/ {
            split($(NF - 2), path, "/")
            if (path[5] == 0) reads[path[3]] = $NF; else written[$NF] = 1
        }
        /^==> \/proc\/[0-9]+\/cmdline <==$/ {
            split($2, path, "/")
            id = named = path[3]
            getline
            words[id] = $0
            shell[id] = $1 ~ /(^|\/)((a|ba|da|k|z)?sh|make)$/
            launcher[id] = $0 ~ /^([^ ]+ )?([^ ]*\/)?(torchrun|accelerate|deepspeed) / ||
                $0 ~ /^[^ ]*python[^ ]*( -[^ ]+)* -m torch\.distributed\.(run|launch) /
            status = "/proc/" id "/status"
            while ((getline <status) > 0) {
                if ($1 == "PPid:") { parent[id] = $2; has_child[$2] = 1 }
                # The bit of SIGTERM. After `&`, a shell has SIGINT and SIGQUIT ignored.
                if ($1 == "SigCgt:") handles[id] = $2 ~ /[4-7c-f]...$/
                if ($1 == "SigIgn:") background[id] = $2 ~ /[67ef]$/
            }
            close(status)
        }
        END {
            for (id in parent) if (handles[id])
                for (up = parent[id]; up in parent; up = parent[up]) {
                    above_handler[up] = 1
                    # A mere fork, such as a data loader, makes no launcher of its parent.
                    if (words[up] != words[id]) above_worker[up] = 1
                }
            for (id in parent) if (!(parent[id] in parent)) visit(id, id == job)
            for (id in ours) if (!foreground || !background[id]) {
                give("counted", id)
                if (!ours[id]) print "unhandled=1"
            }
        }')"
} 2>/dev/null

# Sets $own_code to the first failure among the counted, or to 0. Their parents are stopped, so
# they are still there to be read.
read_own_code() {
    own_code=0
    for id in $counted; do
        fields=
        { read -r fields <"/proc/$id/stat"; } 2>/dev/null
        set -- ${fields##*) }
        status=15
        [ "$1" != Z ] || status=${50:-15}
        [ "$own_code" != 0 ] || own_code=$((status & 127 ? 128 + (status & 127) : status >> 8))
    done
    [ "$own_code" != 0 ] || [ -z "$unhandled" ] || own_code=143
}

# A launcher reports within moments. One that starts more work instead is not waited for.
await_launchers() {
    known=" $(echo $members) " turns=0
    while [ $((turns += 1)) -le 50 ] && clock && ! await $((now + 10)) $launchers; do
        find_members
        for id in $members; do
            case $known in *" $id "*) ;; *) return ;; esac
        done
    done
}

# Only the programs get SIGTERM. The shells around them are held meanwhile, so that none starts
# another command or dies with the exit code. Sets $own_code if that is not the code of $job.
# Fails if SIGKILL was needed.
stop_members() {
    set_deadline "$1"
    own_code= held= turns=0
    while assign_parts && [ "$wrappers" != "$held" ] && [ $((turns += 1)) -le 5 ]; do
        held=$wrappers
        kill -STOP $held 2>/dev/null
    done
    if [ -n "$programs" ]; then
        terminate $programs
        if await "$deadline" $savers; then
            await_launchers
            case "$counted " in " " | *" $job "*) ;; *) read_own_code ;; esac
            find_members
            others=
            for id in $members; do
                case "$filters " in *" $id "*) ;; *) others="$others $id" ;; esac
            done
            terminate $others
            await "$deadline" $others
            clock
            await $((now + 300)) $filters || own_code=143
        else
            own_code=137
        fi
    fi
    # A program that outlasted its grace was cut short, even if a second SIGTERM was enough.
    end_members && [ "$own_code" != 137 ]
}
