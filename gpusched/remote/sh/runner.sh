# Runs one order's command at most once. Started in the order's folder.
# Set above: label, attempt, place, place_tries, limit_s, grace_s, scheduled, reset_signals,
# machine (the folder of its machine's first order), park, self_destruct, self_destruct_after_s and
# idle_park_s.

trap 'woken=1' HUP USR1
trap 'woken=1 evicted=1' TERM USR2
evicted= cause= killed=0 clear=1 code=143 group=

# Every tool would otherwise load the locale's files at start-up. job.sh restores the variable.
[ -z "${LC_ALL+set}" ] || export GPUSCHED_LC_ALL="$LC_ALL"
export LC_ALL=C

# A file that merely cannot be reached, as on a file server that is away, is not deleted.
is_deleted() {
    [ ! -e "$1" ] && case $(ls -d "$1" 2>&1) in *"No such file"*) ;; *) false ;; esac
}

is_whole() { ! is_deleted run/runner.sh && { [ -z "$place" ] || ! is_deleted "$place/$label.order"; }; }

# Sets $cause if the command must stop.
check_orders() {
    clock
    { read -r renewed <limit && limit_s=$renewed; } 2>/dev/null
    if [ -e stop ]; then
        cause=stopped
    elif ! is_whole; then
        cause=deleted grace_s=0
    elif [ -n "$limit_s" ] && [ $((now - began)) -ge $((limit_s * 100)) ]; then
        cause=time
    elif [ -e ../preemption-notice ]; then
        cause=preempted grace_s=$((grace_s < 60 ? grace_s : 60)) # its save has yet to be sent
    elif [ -e run/idle ]; then
        cause=idle grace_s=$((grace_s < 15 ? grace_s : 15)) # it has hung, so it is not saving
    fi
    [ -n "$cause" ]
}

# After the command has deleted the order's files: what a worker needs to learn of it, and to fetch.
rebuild() {
    (umask 077 && mkdir -p "$PWD/run") && cd "$PWD" || return
    echo "$$ $runner_born $boot" >claim
    true >>go >>armed
    if [ -n "$place" ] && [ -d "$place" ]; then
        hold_place
        [ -h run/work ] || ln -s "../$place/work" run/work
    fi
}

# A machine's start script clears `armed`, in case it follows a restart that killed us.
# `parks` tells it to park the machine, and its time tells a worker when the machine stopped.
mark_running() {
    [ -n "$self_destruct" ] || return 0
    [ -e "$machine/armed" ] || true >"$machine/armed"
    [ -z "$park" ] || { echo 1<>parks; echo 1<>"$machine/parks"; }
}

keep_machine() { [ -z "$self_destruct" ] || [ -e ended ] || hold "$label" 30; }

holds_results() {
    for each in ../*/parks; do
        each=${each%/parks}
        [ -e "$each/overdue" ] || [ -e "$each/delivered" ] || [ -e "$each/vacated" ] || return 0
    done
    false
}

# Of the orders that have been cleared away, only the last keeps its switch.
is_relieved() {
    [ -e vacated ] && read -r switch <../switch && [ "$switch" != "$label" ]
}

# For when no worker comes to end the rental.
dead_man_switch() {
    clock
    this_boot
    due=$((now + self_destruct_after_s * 100)) pause_s=1 park_tries=20
    while [ -e armed ] && ! is_relieved; do
        clock
        mark_running
        { read -r postponed <postponed; } 2>/dev/null || postponed=0
        if [ ! -e overdue ] && { [ "$now" -lt "$due" ] || [ "$now" -lt "$postponed" ]; }; then
            keep_machine
            sleep 1
            continue
        fi
        rm -f "../holds/$label"
        if is_held || { true >../holds/ending; is_held; }; then
            rm -f ../holds/ending
            sleep 1
            continue
        fi
        ending=$self_destruct
        # A machine that will not park must still stop billing, after a quarter of an hour.
        [ -z "$park" ] || ! holds_results || [ $((park_tries -= 1)) -lt 0 ] || ending=$park
        sh -c "$ending" &
        call=$! naps=0
        while kill -0 "$call" && [ $((naps += 1)) -lt 1200 ]; do nap; done
        [ "$naps" -lt 1200 ] || kill -KILL "$call"
        wait "$call" && return
        sleep "$pause_s"
        [ "$pause_s" -ge 60 ] || pause_s=$((pause_s * 2))
    done
}

# The runner blocks on the command, so that it sees the exit at once. This wakes it for the rest,
# and stands in for it if it is killed.
watch() {
    trap '' HUP
    trap 'kill $! 2>/dev/null; exit' TERM
    while [ ! -e exit ]; do
        sleep 1 &
        wait $!
        birth $$
        if [ "$born" != "$runner_born" ]; then
            [ -e exit ] && return
            stop_members "$grace_s"
            [ -z "$self_destruct" ] || dead_man_switch
            return
        fi
        clock
        track_activity
        birth "$job"
        [ -z "$born" ] || birth "${copier:-$job}"
        if check_orders || [ -z "$born" ]; then kill -USR1 $$; fi
        echo $((now - began)) 1<>run/elapsed
        mark_running
        keep_machine
        [ -e armed ] || true >armed
    done
}

# The command leads a new session, so all its descendants are in that session or a later one.
is_in_older_session() {
    session=
    [ -n "$detach" ] && birth "$1" && [ "$session" -lt "$job" ]
}

# Process ids cannot wrap around within a second, so after so short a command only the few ids
# given out since need a look. That spares reading the environment of the whole machine.
left_nothing() {
    clock
    { read -r _ _ _ _ newest </proc/loadavg; } || return
    [ $((now - began)) -lt 100 ] && [ "$job" -lt "$watcher" ] && [ "$watcher" -le "$newest" ] &&
        [ $((newest - job)) -lt 200 ] || return
    everyone=$suspects suspects= id=$job
    while [ $((id += 1)) -le "$newest" ]; do
        [ "$id" != "$watcher" ] && [ -e "/proc/$id" ] || continue
        [ -z "$suspects" ] && is_in_older_session "$id" || suspects="$suspects /proc/$id/environ"
    done
    find_members
    suspects=$everyone
    [ -z "$members" ]
}

copy_log() {
    (trap '' HUP TERM USR1 USR2; exec cat <&8 >>log 9>&-) &
    copier=$!
}

# A full disk ends the copier. The runner holds the pipe open, so the command lives on.
revive_copier() {
    [ -n "$copier" ] || return
    birth "$copier"
    [ -z "$born" ] || return
    if wait "$copier"; then copier=; else copy_log; fi
}

# Bounded, since a process that escaped us may hold the pipe open.
drain_log() {
    revive_copier
    [ -n "$copier" ] || return
    for _ in 1 2 3; do
        woken=
        wait "$copier" || [ -z "$woken" ] && return
    done
    kill -KILL "$copier"
}

supervise() {
    # Through a pipe, because `echo >/dev/stderr` would empty a log file that it could reach.
    copier=
    if [ -p run/pipe ] || mkfifo run/pipe; then
        command exec 7<>run/pipe 8<run/pipe 9>run/pipe 7<&- && copy_log
    fi
    [ -n "$copier" ] || command exec 9>>log
    shell=sh detach=
    command -v bash >/dev/null && shell=bash
    # The command gets a process group of its own, except where a scheduler tracks ours.
    if [ -z "$scheduled" ]; then
        if command -v setsid >/dev/null; then detach=setsid; else set -m 2>/dev/null; fi
    fi
    # After `&` SIGINT is ignored, and a shell cannot undo that, nor what it has inherited.
    [ -n "$reset_signals" ] || ! /usr/bin/env --default-signal || reset_signals=yes
    [ "$reset_signals" != yes ] || shell="/usr/bin/env --default-signal $shell"
    GPUSCHED_RUN=$mark GPUSCHED_ORDER_DIR=$PWD $detach $shell run/job.sh >&9 2>&1 8<&- 9>&- &
    job=$!
    exec 9>&-
    set +m
    [ -n "$scheduled" ] || group=$job
    birth "$job"
    echo "$job $born" >run/group
    watch &
    watcher=$!

    while [ -z "$evicted" ] && ! check_orders; do
        woken=
        wait "$job"
        code=$?
        [ "$code" -gt 128 ] && [ -n "$woken" ] || break
        revive_copier
    done
    if [ -n "$scheduled" ]; then
        # A scheduler signals each process in turn, so the command's end may come before our signal.
        tries=$((code == 143 ? 100 : 5))
        while [ -z "$cause$evicted" ] && [ $((tries -= 1)) -ge 0 ]; do nap; done
    fi
    if [ -n "$cause$evicted" ]; then
        birth "$job"
        # The command may be too new to have its group or its mark yet.
        [ -z "$born" ] || find_members || kill -KILL "$job"
        stop_members "$grace_s" || killed=1
        code=137
        [ "$clear" = 0 ] || { wait "$job"; code=$?; }
        code=${own_code:-$code}
    elif ! left_nothing; then
        set_deadline $((grace_s < 3 ? grace_s : 3))
        end_members || [ "$code" = 0 ] || killed=1
    fi
    drain_log
    kill "$watcher"

    if [ -e ended ]; then
        cause=stopped killed=1
    elif [ "$cause" = deleted ] || { [ ! -e stop ] && ! is_whole; }; then
        cause=deleted killed=1
    elif [ -n "$cause" ]; then
        :
    elif [ -n "$evicted" ]; then
        cause=lost
    elif ! printf '%8192s' '' >run/disk-check; then
        cause=disk
    elif [ ! -e run/set-up ]; then
        cause=setup
    fi
}

if [ "${1-}" = rearm ]; then
    exec </dev/null >/dev/null 2>&1
    rm -f ../holds/ending
    dead_man_switch
    exit
fi

birth $$
runner_born=$born
this_boot
mark=$label:$$:$runner_born:
# With -C the file is created exclusively, so exactly one runner ever passes.
set -C
echo "$$ $runner_born $boot" >claim || exit 0
set +C
true >armed
# Closing these tells whoever started us that the claim is made.
exec </dev/null >/dev/null 2>&1

# This takes the log's first block, so that a command that fills the disk at once is still heard.
[ -e log ] || { echo 1 >log-start && echo >log; }
mark_running
keep_machine
[ -z "$self_destruct" ] || [ ! -e ../holds/idle ] || rm ../holds/idle
# The work folder has links to these files, and the job must be able to free their space.
[ ! -d agent/work ] || rm -rf agent/work
[ -z "$place" ] || take_place
clock
began=$now
check_orders || supervise
[ "$cause" != deleted ] && [ -d run ] || [ -e ended ] || rebuild
clock
# Staging wrote this file, so that the record needs no new block on a full disk.
printf '%-63s\n' "$code ${cause:--} $killed $clear $((now - began))" 1<>run/exit
[ -n "$self_destruct" ] || exec mv run/exit exit
mv run/exit exit
trap - TERM
# The user asked not to pay for an idle machine, and one that parks loses nothing by it.
[ "$cause" != idle ] || [ -z "$park" ] || self_destruct_after_s=$idle_park_s
dead_man_switch
