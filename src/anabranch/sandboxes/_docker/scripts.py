"""The shell side of the Docker back end: a server on the container's standard input, and commands.

The server lives for as long as its input is open, and the container for as long as the server. So
however this process ends, its containers end too. For that the server must always be reading, and
each step runs beside it.

A request is a line: `stop`, `quit`, or `step` with the sizes of a script and of an archive, which
follow. The archive is in base64, since Podman takes certain bytes for the keys that detach it. A
step's reply is a line with its exit code and a size, then that much of its archive or, if it
failed, of what it printed.
"""

from anabranch.sandboxes._scripts import FOLDER

GREETING = b"anabranch is ready\n"

# Process 1 only waits, which is what collects the orphans of commands.
ENTRY = "sh; exit"

# One compound command, so that the shell has read all of it, and no more, when it begins.
SERVE = rf"""{{
ours={FOLDER}
# Sets parent, group and session. It starts no process, so it works when there is room for none.
look_at() {{
    status=
    {{ while read -r line; do status=$line; done <"/proc/$1/stat"; }} 2>/dev/null || return 1
    [ -n "$status" ] || return 1
    set -- ${{status##*) }}
    parent=$2 group=$3 session=$4
}}
# Whether a process is ours, or belongs to a command that was left running.
is_spared() {{
    look_at $1 || return 0
    [ $session != $our_session ] || return 0
    while [ -n "$lingering" ]; do
        case " $lingering " in *" $session "*) return 0 ;; esac
        [ $parent -gt 1 ] && look_at $parent || break
    done
    return 1
}}
sweep() {{
    lingering=
    [ ! -e $ours/lingering ] || read -r lingering <$ours/lingering || :
    found=yes
    while [ $found = yes ]; do
        found=no
        for process in /proc/[0-9]*; do
            if ! is_spared ${{process#/proc/}} && look_at ${{process#/proc/}}; then
                kill -9 -$group 2>/dev/null && found=yes
            fi
        done
    done
}}
answer() {{
    rm -f $ours/out
    (. $ours/step) >$ours/said 2>&1
    code=$? reply=$ours/out
    [ $code = 0 ] || reply=$ours/said
    [ -e $reply ] || reply=/dev/null
    echo "$code $(wc -c <$reply)" && cat $reply || kill $$
}}
look_at $$; our_session=$session
mkdir -p $ours || exit
echo {GREETING.decode().strip()}
while read -r request script_size input_size; do
    case $request in
    step)
        head -c $script_size >$ours/step && head -c $input_size | base64 -d >$ours/in || exit
        answer </dev/null &
        ;;
    stop) sweep ;;
    *) break ;;
    esac
done
exit
}}
"""

# The engine is nearly always on this machine, where gzip costs more than it saves.
UNCOMPRESSED = "zip=\n"

CHECK = r"""
setsid true
dd --version >/dev/null
"""

# Its arguments are how much output to keep at each end, and whether processes are to run on.
EXECUTE = r"""
keep() {
    head -c $2 >$job/results/$1.head
    LC_ALL=C dd bs=64k 2>$job/$1.rest | tail -c $2 >$job/results/$1.tail
    rest=$(tail -n 1 $job/$1.rest)
    echo $(($(wc -c <$job/results/$1.head) + ${rest%% *})) >$job/results/$1.size
}
mkfifo -m 666 $job/stdout $job/stderr
keep stdout $1 <$job/stdout &
keep stderr $1 <$job/stderr &
shell=$(command -v bash || command -v sh) text=$(cat $job/command)
setsid=$(command -v setsid) timeout=$(command -v timeout)
tick $ours/started
code=0
(
    exec >$job/stdout 2>$job/stderr <$job/stdin
    export PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 TERM=dumb LANG="${LANG:-C.UTF-8}"
    ulimit -c 0
    ulimit -f 8388608 2>/dev/null || :
    # When memory runs out, the command is what goes.
    { echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null || :
    if [ $2 = yes ]; then
        read -r pid _ </proc/self/stat
        printf '%s ' $pid >>$ours/lingering
    fi
    # `timeout` sets no limit. It undoes the shell's ignoring of SIGINT in what runs beside it.
    set -- "$setsid" "$timeout" 0 "$shell" -c "$text"
    . $job/env
    exec "$@"
) || code=$?
sweep
wait
echo $code >$job/results/code
"""
