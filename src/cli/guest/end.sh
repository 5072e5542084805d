# shellcheck shell=sh disable=SC2013,SC2154,SC2086
# Ends the process $root and its descendants, and those that have left the tree but have $id in
# their environment. With $spare, `run.sh` and its helpers live on, to pass on the last output.
# $folder is that of `run.sh`, if $root is that script.

# Each as PID:PARENT.
processes() {
    if [ -e /proc/self/status ]; then
        grep -s ^PPid: /proc/[0-9]*/status | tr -cd '0-9:\n' | tr -s :
    else
        ps -A -o pid= -o ppid= | while read -r pid parent; do echo "$pid:$parent"; done
    fi
}

has() {
    case " $1 " in *" $2 "*) ;; *) return 1 ;; esac
}

# Brings $doomed up to date, and fails if none is left.
look() {
    known=$doomed doomed=
    for file in $(grep -ls "VMRUNNER_EXEC=$id" /proc/[0-9]*/environ); do
        file=${file%/*}
        known="$known ${file##*/}"
    done
    table=$(processes) has_grown=yes
    while [ -n "$has_grown" ]; do
        has_grown=
        for pair in $table; do
            pid=${pair%:*}
            if has "$known" "$pid" || has "$root $doomed" "${pair#*:}"; then
                has "$spared $doomed" "$pid" || doomed="$doomed $pid" has_grown=yes
            fi
        done
    done
    [ -n "$doomed" ]
}

doomed=$root spared=
if [ -n "$spare" ] && read -r spared <"$folder/helpers"; then
    doomed=
elif [ -z "$spare" ] && [ -n "$folder" ] && [ ! -d "$folder" ]; then
    # It has ended by itself, and its id may be another's by now.
    exit 0
fi
look && kill -TERM $doomed
for pause in 0.1 0.2 0.4 0.8 1.5; do
    look || break
    sleep $pause
done
for pause in 0.1 0.2 0.4; do
    look || break
    kill -KILL $doomed
    sleep $pause
done
[ -n "$spared" ] || [ -z "$folder" ] || rm -rf "$folder"
exit 0
