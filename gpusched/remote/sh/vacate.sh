# Clears an order away so that its machine can take another job. Prints what is still wrong with
# the machine, if anything. Runs after end.sh. Set above: label, gpus and checks_gpus.

# A daemon that has shed its group and its variables still has the work folder as its own.
kill_strays() {
    work=$(cd -P run/work 2>/dev/null && pwd) || return 0
    strays=$(ls -l /proc/[0-9]*/cwd 2>/dev/null | WORK=$work awk '
        index($0 "/", " -> " ENVIRON["WORK"] "/") { sub(/.*\/proc\//, ""); print $0 + 0 }')
    [ -z "$strays" ] || kill -KILL $strays 2>/dev/null || :
}

# A driver takes a moment to free the memory of a killed process.
check_gpus() {
    for _ in 1 2 3 4 5; do
        used=$(nvidia-smi --query-gpu=index,memory.used,memory.total --format=csv,noheader,nounits) ||
            { echo "nvidia-smi fails"; return; }
        echo "$used" | awk -F ', *' -v ours=",$gpus," '
            (ours == ",," || index(ours, "," $1 ",")) && $2 > 1024 && $2 > $3 / 10 { exit 1 }' && return
        sleep 1
    done
    echo "something still holds its GPU memory"
}

delete_files() {
    rm -rf run log agent incoming.* 2>/dev/null || { chmod -R u+rwx run; rm -rf run; } 2>/dev/null
    [ ! -e run ] || echo "the job's files cannot be deleted"
}
