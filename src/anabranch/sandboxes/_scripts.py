"""The shell side of a box in a container. It needs no Python in the image.

A step finds its inputs in `$job`, and leaves an archive called `out` in `$ours`.
"""

FOLDER = "/var/tmp/.anabranch"

COMMON = rf"""
set -e
umask 022
ours={FOLDER} job={FOLDER}/job zip=-z
mkdir -p $ours /workspace
rm -rf $job $ours/out
mkdir $job $job/results
cd /workspace
# Waits for the clock to pass a file's time, so that any later change has a newer one.
tick() {{
    touch "$1" $ours/now
    touch $ours/now
    until [ $ours/now -nt "$1" ]; do touch $ours/now; done
}}
"""

UNPACK = r"""
tar -xmf $ours/in --no-same-owner -C $job
rm $ours/in
"""

PREPARE = r"""
find . -mindepth 1 -printf '' -delete
tar --verbatim-files-from -czf $ours/out -T /dev/null
timeout 5 xargs -0r true </dev/null
touch probe
rm probe
ls -A /tmp >$ours/tmp
tick $ours/born
"""

CLEAN = r"""
changed=$(find / -xdev \( -path /workspace -o -path /tmp -o -path $ours -o -path /proc \
    -o -path /sys -o -path /dev \) -prune -o -cnewer $ours/born -print -quit 2>/dev/null || :)
if [ -n "$changed" ]; then echo "another branch changed $changed" >&2; exit 1; fi
xargs -0r rm -rf <$job/remove
for path in /tmp/* /tmp/.[!.]* /tmp/..?* /dev/shm/* /dev/shm/.[!.]*; do
    grep -qxF -e "${path#/tmp/}" $ours/tmp || rm -rf "$path"
done
"""

PUT = r"""
xargs -0r rm -rf <$job/remove
xargs -0r rmdir -p <$job/prune 2>/dev/null || :
tar -xzmpf $job/files --no-same-owner
"""

GET = r"""
# A background process may change or remove a file as it is read.
tar $zip -cf $ours/out --no-recursion --hard-dereference --null --verbatim-files-from \
    --ignore-failed-read -T $job/wanted || [ $? = 1 ]
"""

# Its arguments are the time-out, the file that stops it, and how much output to keep at each end.
EXECUTE = r"""
before=" $(cd /proc && echo [0-9]*) "
# Ends the processes of this container that began since.
sweep() {
    read -r self _ </proc/self/stat
    found=yes
    while [ $found = yes ]; do
        found=no
        for process in /proc/[0-9]*; do
            pid=${process#/proc/}
            case "$before$self " in *" $pid "*) continue ;; esac
            if [ $process/ns/mnt -ef /proc/self/ns/mnt ] && kill -9 $pid 2>/dev/null; then
                found=yes
            fi
        done
    done
}
shell=$(command -v bash || command -v sh) timeout=$(command -v timeout) text=$(cat $job/command)
tick $ours/started
(
    timeout $1 sh -c "until [ -e $ours/$2 ]; do sleep 0.1; done" || [ $? = 124 ] || exit
    [ -e $job/results/code ] || : >$job/results/killed
    while :; do sweep; sleep 0.1; done
) >/dev/null 2>&1 &
code=0
(
    export PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 TERM=dumb LANG="${LANG:-C.UTF-8}"
    ulimit -c 0
    ulimit -f 8388608 2>/dev/null || :
    # With no time-out of its own, `timeout` only gives the command a process group.
    set -- "$timeout" 0 "$shell" -c "$text"
    . $job/env
    exec "$@" <{job}/stdin >{job}/stdout 2>{job}/stderr
) || code=$?
echo $code >$job/results/code
sweep
for stream in stdout stderr; do
    wc -c <$job/$stream >$job/results/$stream.size
    head -c $3 $job/$stream >$job/results/$stream.head
    tail -c +$(($3 + 1)) $job/$stream | tail -c $3 >$job/results/$stream.tail
done
""".replace("{job}", f"{FOLDER}/job")  # The user's variables may include one called `job`.

REPORT = r"""
mkdir -p /workspace
cd /workspace
list() {
    find . -ignore_readdir_race \( -type d ! -perm 755 -exec chmod 00755 {} \; \
        -o -type f ! -perm -u=r -exec chmod u+r {} \; -o -true \) \
        ! -path . -printf '%y %m %s %i %C@ %P\0' >$job/results/listing
}
# A background process may remove a folder as it is listed.
list || list || list
tar $zip -cf $ours/out -C $job/results .
rm -rf $job
"""
