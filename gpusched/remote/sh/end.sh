# Bars a start, kills what is left and proves it. Set above: label and scheduled.
# The runner signs its claim and then looks for `stop`; this does the reverse, so one sees the other.

true >>stop && true >>ended || [ -e claim ] || exit
rm -f run/env

if [ -n "$scheduled" ]; then
    # The runner is on another node and obeys `ended`. Only the scheduler can prove the end.
    naps=0
    while [ -s claim ] && [ ! -e exit ] && [ $((naps += 1)) -le 50 ]; do nap; done
else
    naps=0
    while runner_alive && [ ! -e exit ]; do
        [ $((naps += 1)) -le 300 ] || { echo "the runner does not stop" >&2; exit 1; }
        kill -CONT "$runner" && kill -USR1 "$runner"
        nap
    done
    find_group
    kill_members || { echo "processes outlive SIGKILL:" $members >&2; exit 1; }
fi
release_place
