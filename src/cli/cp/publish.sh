# shellcheck shell=sh disable=SC2154
# Gives $draft/content the name $target. A file gets $mode, and the owner of the one it replaces.

# merge ACTION NEW OLD: does ACTION for each part of NEW that is not a folder on both sides.
merge() {
    if [ -d "$2" ] && [ ! -L "$2" ] && [ -d "$3" ]; then
        for entry in "$2"/* "$2"/.[!.]* "$2"/..?*; do
            [ -e "$entry" ] || [ -L "$entry" ] || continue
            merge "$1" "$entry" "$3/${entry##*/}" || return
        done
    else
        "$@"
    fi
}

check() {
    if [ -d "$1" ] && [ ! -L "$1" ]; then
        [ -e "$2" ] || [ -L "$2" ] || return 0
        printf '%s is not a folder\n' "$2" >&2
    else
        [ -d "$2" ] && [ ! -L "$2" ] || return 0
        printf '%s is a folder\n' "$2" >&2
    fi
    return 1
}

move() {
    # `mv` would follow a link to a folder.
    [ ! -d "$2" ] || rm "$2" || return
    mv -f "$1" "$2"
}

# From here on the host cannot discard it, so this runs to its end even if `cp` does not.
mv "$draft" "$draft.whole" || exit
trap 'rm -rf "$draft.whole"' EXIT
new=$draft.whole/content
if [ -n "$mode" ]; then
    if [ -e "$target" ] && owner=$(stat -c %u:%g "$target" || stat -f %u:%g "$target"); then
        chown "$owner" "$new"
    fi 2>/dev/null
    chmod "$mode" "$new" || exit
fi
merge check "$new" "$target" && merge move "$new" "$target"
