# Stands in for srun where there is no Slurm: it drops the options, and runs the one task.
tasks=1
while :; do
    case ${1-} in
        --) shift; break ;;
        -n | --ntasks | --ntasks-per-node) tasks=$2; shift 2 ;;
        --ntasks=* | --ntasks-per-node=*) tasks=${1#*=}; shift ;;
        -n*) tasks=${1#-n}; shift ;;
        -[AcCeGJNopqtw] | --nodes | --cpus-per-task | --gpus | --gpus-per-task | --gres | --mem | \
            --jobid | --job-name | --time | --output | --error | --export | --cpu-bind | --mpi)
            shift 2 ;;
        -*) shift ;;
        *) break ;;
    esac
done
if [ "$tasks" != 1 ]; then
    echo "gpusched: srun can start $tasks tasks only on a Slurm pool" >&2
    exit 1
fi
exec "$@"
