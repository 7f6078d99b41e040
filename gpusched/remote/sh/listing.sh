# Describes a file or a folder's contents, in fields that end with NUL, so any name survives.

if stat -c %f / >/dev/null 2>&1; then
    flag=-c format='%f|%s|%Y %y|%Z %z|%d:%i|%h'
else
    flag=-f format='%Xp|%z|%m %Fm|%c %Fc|%d:%i|%l'
fi

# Each batch is its names, an empty field, one field of stat lines, then each link's target.
batch='
    flag=$1 format=$2; shift 2
    printf "%s\000" "$@" ""
    stat "$flag" "$format" "$@" || exit
    printf "\000"
    for name; do [ ! -h "$name" ] || { readlink "$name"; printf "\000"; }; done'

# A link that the job itself names is followed; links below it are not.
describe() {
    if [ -d "$1" ]; then
        (cd "$1" && find . -exec sh -c "$batch" sh "$flag" "$format" {} +) || return
    elif [ -f "$1" ]; then
        printf '.\000\000' && stat -L "$flag" "$format" "$1" && printf '\000' || return
    fi
    printf '\000'
}
