# Links the path $1 to the path $2 in the work folder. Only a stale link of ours or an empty folder
# is replaced, since the sandbox's machines are the user's own.
gpusched_mount() {
    [ -e "$2" ] || mkdir -p "./$2" || return
    [ ! "$1" -ef "./$2" ] || return 0
    if [ -h "$1" ]; then
        [ -e "$1" ] || case $(readlink "$1") in */work/*) rm "$1" ;; esac
    elif [ -d "$1" ]; then
        rmdir "$1" 2>/dev/null
    fi
    if [ -e "$1" ] || [ -h "$1" ]; then
        printf 'gpusched: cannot mount %s, since the machine has files there\n' "$1" >&2
        return 1
    fi
    mkdir -p "${1%/*}/" && ln -s "$PWD/$2" "$1"
}
