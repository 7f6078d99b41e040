# Starting and asking the agent. Runs in the order's folder. Needs processes.sh.

agent_alive() {
    { read -r agent agent_born <agent/process; } 2>/dev/null || return
    birth "$agent"
    [ -n "$born" ] && [ "$born" = "$agent_born" ]
}

find_python() {
    for python in python3 python python3.12 python3.11 python3.10; do
        "$python" -ISc 'import ssl, sys, zlib; sys.exit(sys.version_info < (3, 10))' && return
    done </dev/null >/dev/null 2>&1
    false
}

# Its files come as a tar stream on the input. Prints "none" if it cannot run here.
start_agent() {
    ! agent_alive && [ ! -e go ] && [ ! -e stop ] || return 0
    find_python || { echo none; return; }
    rm -rf agent && mkdir -m 700 agent && (cd agent && exec tar -xof -) || exit
    detach=
    if command -v setsid >/dev/null; then detach=setsid; else set -m 2>/dev/null; fi
    $detach "$python" -IS -X utf8 agent/code </dev/null >agent/log 2>&1 &
    birth $!
    echo "$! $born" >agent/process
}

# Takes the instructions, and how many naps to wait for the downloads.
report_agent() {
    { printf '%s' "$1" >agent/new.$$ && mv agent/new.$$ agent/instructions; } 2>/dev/null
    naps=0
    while [ ! -e agent/ready ] && agent_alive && [ $((naps += 1)) -le "$2" ]; do nap; done
    if agent_alive; then echo running; else echo ended; fi
    cat agent/status 2>/dev/null || :
}

# Takes their length, by which a broken transfer shows.
replace_urls() {
    (umask 077 && cat >agent/new.$$) && [ $(wc -c <agent/new.$$) = "$1" ] && mv agent/new.$$ agent/urls
}

stop_agent() {
    ! agent_alive || kill -KILL "$agent"
    rm -f agent/urls
}
