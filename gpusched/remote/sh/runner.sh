# Runs one order's command at most once. Started in the order's folder.
# Set above: label, limit_s, grace_s, scheduled, self_destruct and self_destruct_after_s.

trap '' HUP
trap 'woken=1' USR1
trap 'woken=1 evicted=1' TERM USR2
evicted= cause= killed=0 clear=1 code=143 group=

# Sets $cause if the command must stop.
check_orders() {
    clock
    { read -r renewed <limit && limit_s=$renewed; } 2>/dev/null
    if [ -e stop ]; then
        cause=stopped
    elif [ -n "$limit_s" ] && [ $((now - began)) -ge $((limit_s * 100)) ]; then
        cause=time
    fi
    [ -n "$cause" ]
}

# SIGTERM, then SIGKILL after $1 seconds. Fails if SIGKILL was needed.
end_members() {
    find_members || return 0
    kill -TERM $members 2>/dev/null
    kill -CONT $members 2>/dev/null
    clock
    asked=$now
    while [ ! -e ended ] && [ $((now - asked)) -lt $(($1 * 100)) ]; do
        if [ $((now - asked)) -lt 200 ]; then nap; else sleep 1; fi
        find_members || return 0
        clock
    done
    kill_members || clear=0
    return 1
}

# For when no worker comes to end the rental.
dead_man_switch() {
    clock
    due=$((now + self_destruct_after_s * 100)) pause_s=1
    while [ -e armed ]; do
        clock
        { read -r postponed <postponed; } 2>/dev/null || postponed=0
        if [ ! -e overdue ] && { [ "$now" -lt "$due" ] || [ "$now" -lt "$postponed" ]; }; then
            sleep 1
            continue
        fi
        sh -c "$self_destruct" &
        attempt=$! naps=0
        while kill -0 "$attempt" && [ $((naps += 1)) -lt 1200 ]; do nap; done
        [ "$naps" -lt 1200 ] || kill -KILL "$attempt"
        wait "$attempt" && return
        sleep "$pause_s"
        [ "$pause_s" -ge 60 ] || pause_s=$((pause_s * 2))
    done
}

# The runner blocks on the command, so that it sees the exit at once. This wakes it for the rest,
# and stands in for it if it is killed.
watch() {
    trap 'kill $! 2>/dev/null; exit' TERM
    while [ ! -e exit ]; do
        sleep 1 &
        wait $!
        birth $$
        if [ "$born" != "$runner_born" ]; then
            [ -e exit ] && return
            end_members "$grace_s"
            [ -z "$self_destruct" ] || dead_man_switch
            return
        fi
        birth "$job"
        if check_orders || [ -z "$born" ]; then kill -USR1 $$; fi
        echo $((now - began)) 1<>run/elapsed
        # A machine's start script clears this, in case it follows a restart that killed us.
        [ -e armed ] || true >armed
    done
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
        [ "$id" = "$watcher" ] || [ ! -e "/proc/$id" ] || suspects="$suspects /proc/$id/environ"
    done
    find_members
    suspects=$everyone
    [ -z "$members" ]
}

# Bounded, since a process that escaped us may hold the pipe open.
drain_log() {
    for _ in 1 2 3; do
        woken=
        wait "$copier" || [ -z "$woken" ] && return
    done
    kill -KILL "$copier"
}

supervise() {
    # Through a pipe, because `echo >/dev/stderr` would empty a log file that it could reach.
    output=log copier=
    if [ -p run/pipe ] || mkfifo run/pipe; then
        (trap '' TERM USR1 USR2; exec cat <run/pipe >>log) &
        output=run/pipe copier=$!
    fi
    shell=sh detach=
    command -v bash >/dev/null && shell=bash
    # The command gets a process group of its own, except where a scheduler tracks ours.
    if [ -z "$scheduled" ]; then
        if command -v setsid >/dev/null; then detach=setsid; else set -m 2>/dev/null; fi
    fi
    GPUSCHED_RUN=$mark GPUSCHED_ORDER_DIR=$PWD $detach $shell run/job.sh >>$output 2>&1 &
    job=$!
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
    done
    if [ -n "$cause$evicted" ]; then
        birth "$job"
        # The command may be too new to have its group or its mark yet.
        [ -z "$born" ] || find_members || kill -KILL "$job"
        end_members "$grace_s" || killed=1
        code=137
        [ "$clear" = 0 ] || { wait "$job"; code=$?; }
    elif ! left_nothing; then
        end_members "$((grace_s < 3 ? grace_s : 3))" || [ "$code" = 0 ] || killed=1
    fi
    [ -z "$copier" ] || drain_log
    kill "$watcher"

    if [ -e ended ]; then
        cause=stopped killed=1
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

clock
began=$now
check_orders || supervise
clock
# Staging wrote this file, so that the record needs no new block on a full disk.
printf '%-63s\n' "$code ${cause:--} $killed $clear $((now - began))" 1<>run/exit
[ -n "$self_destruct" ] || exec mv run/exit exit
mv run/exit exit
trap - TERM
dead_man_switch
