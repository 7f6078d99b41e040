# What a rental keeps for its next jobs, in layers: a work folder as it was staged (inputs.LABEL),
# and as setup left it (setup.LABEL). Set above: label, cache and packed.
#
# Layers are copied by hard links, which take neither time nor space. Small files near the top,
# which programs tend to rewrite, get real copies. If a job changes a linked file in place, the
# layer has a file newer than its stamp and is not used again.

# Copies the folder $1 into $2, without the path $3, which is given as a pattern in $4.
clone() (
    mkdir -p "$2" && to=$(cd "$2" && pwd) && cd "$1" && cp -al . "$to" || exit
    [ -z "${3-}" ] || rm -rf "${to:?}/$3" || exit
    set -- '(' -name site-packages -o -path "./${4:-..}" ')' -prune -o -type f
    # Jobs that run side by side cannot wait to find out that another has changed a file.
    if [ -z "$packed" ]; then
        depth=3
        [ "$(find . -maxdepth 3 "$@" -size -513 -print | head -n 5001 | wc -l)" -le 5000 ] || depth=1
        set -- -maxdepth "$depth" "$@" -size -513
    fi
    find . "$@" -exec sh -c '(cd "$0" && rm -f "$@") && cp -p --parents "$@" "$0"' "$to" {} +
)

# A layer keeps its files from being freed, so it is made only where there is room for it.
has_room() {
    [ "$(du -sk . | cut -f 1)" -lt "$(df -Pk . | awk 'NR == 2 { print $4 }')" ]
}

# A layer that a running job may use is only marked, and is deleted when the machine is empty.
retire() {
    for layer; do
        rm -f "$layer/stamp"
        [ -n "$packed" ] || rm -rf "$layer"
    done
}

delete_retired() {
    for layer in "$cache"/inputs.* "$cache"/setup.*; do
        [ -e "$layer/stamp" ] || rm -rf "$layer"
    done
}

# Begins the layer $1 from the current folder. The rest is what `clone` leaves out.
begin_layer() {
    layer=$cache/$1.$label
    shift
    has_room && clone . "$layer/work" "$@" && return
    rm -rf "$layer"
    false
}

# Finishes the layer $1, whose key is $2. The nap makes any later change show as newer.
stamp_layer() {
    layer=$cache/$1.$label
    cp "$GPUSCHED_ORDER_DIR/run/manifest" "$layer" && echo "$2" >"$layer/key" &&
        : >"$layer/stamp" && { sleep 0.02 2>/dev/null || sleep 1; }
}

keep_inputs() {
    key=$1
    shift
    retire "$cache"/inputs.*
    begin_layer inputs "$@" && stamp_layer inputs "$key"
}

# A setup may also change the system, so only the machine's last one counts.
forget_setups() { retire "$cache"/setup.*; }

# A setup that leaves a server running must be run for every job. $1 marks the job's processes.
left_no_process() {
    [ "$(grep -ls "GPUSCHED_RUN=$1" /proc/[0-9]*/environ | wc -l)" -le 1 ]
}

keep_setup() {
    key=$1 mark=$2
    shift 2
    left_no_process "$mark" && begin_layer setup "$@" && stamp_layer setup "$key"
}

# After a setup that ran in its layer: copies the result into the current folder.
take_setup() {
    layer=$cache/setup.$label
    [ -z "${3-}" ] || rm -rf "${layer:?}/work/$3"
    find . -path "./${4:-..}" -prune -o ! -type d -exec rm -f {} + && clone "$layer/work" . || return
    ! left_no_process "$2" || stamp_layer setup "$1"
}

# Outputs that a waiting job needs are kept by name, in the folder $1.
drop_changed_outputs() {
    [ ! -e "$1/stamp" ] || find "$1" -type f -newer "$1/stamp" -exec rm -f {} +
}

# Keeps the file $2 as $3, if it has $4 bytes.
keep_output() {
    [ -f "$2" ] && [ "$(wc -c <"$2")" -eq "$4" ] && ln -f "$(readlink -f "$2")" "$1/$3" || :
}

# Prints a line for each layer that is unchanged, with its key, and one for each kept output.
survey() {
    for layer in "$cache"/inputs.* "$cache"/setup.*; do
        [ -e "$layer/stamp" ] || continue
        changed=$(find "$layer/work" -type f -newer "$layer/stamp" ! -name '*.pyc' | head -n 1)
        if [ -z "$changed" ]; then echo "${layer##*/} $(cat "$layer/key")"; else retire "$layer"; fi
    done
    for kept in "$cache"/outputs.*; do
        drop_changed_outputs "$kept"
        for file in "$kept"/*; do [ ! -f "$file" ] || echo "${file#"$cache"/}"; done
    done
}
