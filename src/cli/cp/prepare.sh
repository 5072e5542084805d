# shellcheck shell=sh disable=SC2154
# Finds the real name for a copy of the $kind (file or folder) called $name to $to, and makes the
# folder $draft on the same file system. Prints that folder's path, a NUL, and the real name.
fail() {
    printf '%s\n' "$1" >&2
    exit 1
}

target=${to%"${to##*[!/]}"}
if [ -d "$to" ]; then
    target=$target/$name
elif [ "$kind" = file ] && [ "$target" != "$to" ]; then
    fail "there is no folder $to"
fi
[ ! -L "$target" ] || target=$(readlink -f "$target") || fail "cannot follow the link to its end"
home=${target%/*}
if [ "$kind" = file ]; then
    [ ! -e "$target" ] || [ -f "$target" ] || fail "$target is not a regular file"
elif [ -e "$target" ]; then
    [ -d "$target" ] || fail "$target is not a folder"
    home=$target
fi
[ -d "$home/" ] || fail "there is no folder $home"
mkdir -m 700 "$home/$draft" && printf '%s\000%s' "$home/$draft" "$target"
