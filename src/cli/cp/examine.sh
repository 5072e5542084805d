# shellcheck shell=sh disable=SC2154
# Prints `folder`, or the mode of the file $path. Anything else could hang the agent, or never end.
if [ -d "$path" ]; then
    echo folder
elif [ -f "$path" ]; then
    stat -L -c %a "$path" || stat -L -f %Lp "$path" || true
elif [ -e "$path" ]; then
    echo "it is neither a regular file nor a folder" >&2
    exit 1
else
    echo "there is no such file or folder" >&2
    exit 1
fi
