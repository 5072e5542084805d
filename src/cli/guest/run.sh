# shellcheck shell=sh disable=SC2154
# Runs "$@" so that the host can take its output as it is written, and give it input.
# The host sets $id, $folder, and $input, which is /dev/null or the folder's 0.pipe.
#
# The agent loses data on a pipe, so each stream passes through a file in $folder, named 0, 1 or 2,
# a portion at a time. The file `events` tells the host of each step by a letter, and the host
# answers with a line on the stream's `.turn` pipe. The last line on stdout says how it went.

finish() {
    trap - EXIT
    [ ! -e "$folder/unstarted" ] || set -- unstarted 0
    rm -rf "$folder"
    echo "$id $1"
    exit "$2"
}

decline() {
    echo "$id $1"
    exit
}

is_program() {
    case $1 in
    */*) [ -f "$1" ] && [ -x "$1" ] ;;
    *)
        places=$PATH:
        while [ -n "$places" ]; do
            ! is_program "${places%%:*}/$1" || return 0
            places=${places#*:}
        done
        return 1
        ;;
    esac
}

tell() {
    printf %s "$1" >>"$folder/events"
}

# The agent holds the pipe's other end, so the wait ends with the agent.
await_host() {
    kill -0 "$PPID" && read -r answer <"$folder/$1.turn"
}

# pump STREAM BEGUN FULL. `dd` writes each read at once, and stops after 32 of them.
pump() {
    while true >"$folder/$1" && tell "$2" && dd bs=65536 count=32 >>"$folder/$1"; do
        [ -s "$folder/$1" ] || { tell "$1"; return; }
        tell "$3" || break
        await_host "$1" || break
    done
    tell "$1"
    return 1
}

feed() {
    while true >"$folder/0" && tell i && await_host 0; do
        [ "$answer" = more ] || return 0
        cat "$folder/0" || return
    done
    return 1
}

is_program "$1" || decline no-program
for tool in mkdir mkfifo dd cat rm; do
    command -v "$tool" >/dev/null || decline "lacks $tool"
done
mkdir -m 700 "$folder" || decline no-folder
trap 'rm -rf "$folder"' EXIT
trap exit HUP TERM
tell . || finish no-folder 0
mkfifo "$folder/0.pipe" "$folder/1.pipe" "$folder/2.pipe" \
    "$folder/0.turn" "$folder/1.turn" "$folder/2.turn" || finish no-folder 0

pump 1 o O <"$folder/1.pipe" >/dev/null 2>&1 &
out=$!
pump 2 e E <"$folder/2.pipe" >/dev/null 2>&1 &
err=$!
feeder=
if [ "$input" != /dev/null ]; then
    feed >"$input" 2>/dev/null &
    feeder=$!
fi
echo "$out $err $feeder" >"$folder/helpers"

(
    trap 'true >"$folder/unstarted"' EXIT
    export VMRUNNER_EXEC="$id"
    exec "$@"
) <"$input" >"$folder/1.pipe" 2>"$folder/2.pipe"
code=$?

outcome=ran
wait "$out" || outcome="cut"
wait "$err" || outcome="cut"
if [ -n "$feeder" ]; then
    # That is also how it ends if the command has closed its stdin. Any other end was a false EOF.
    kill -PIPE "$feeder"
    wait "$feeder" || [ $? = 141 ] || outcome=starved
fi
finish "$outcome" "$code"
