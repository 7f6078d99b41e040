# Stands in for srun where there is no Slurm. It runs the one task, and drops the options that ask
# for resources. It refuses those that would change what the task does.
refuse() {
    printf 'gpusched: srun %s works only on a Slurm pool\n' "$1" >&2
    exit 1
}

while :; do
    option=${1-} value=
    case $option in
        --) shift; break ;;
        --*=*) value=${option#*=} option=${option%%=*}; shift ;;
        -[lukKvQOsXZ]* | --label | --unbuffered | --overlap | --exact | --exclusive | --pty | \
            --kill-on-bad-exit | --verbose | --quiet | --overcommit | --no-kill | --preserve-env)
            shift ;;
        --* | -?) value=${2-}; shift 2 ;;
        -?*) value=${option#-?} option=${option%"$value"}; shift ;;
        *) break ;;
    esac
    case $option=$value in
        -n=1 | --ntasks=1 | --ntasks-per-node=1 | --export=ALL) ;;
        -[nDioe]=* | --ntasks=* | --ntasks-per-node=* | --chdir=* | --input=* | --output=* | \
            --error=* | --export=* | --container* | --multi-prog=*)
            refuse "$option" ;;
    esac
done
exec "$@"
