# shellcheck shell=bash
# Sourced after fixtures.sh and root.sh: what scripts/demo does where it cannot use Debian's packages.
# shellcheck disable=SC2154 # those two set the variables

# Whether the guest can be made right here, as on distributions that add to Debian's own archive.
has_debian_packages() {
    (debian_mirror && scripts/install-packages guest) &>/dev/null
}

# Prints the one that answers. Docker's client is of no use without access to its daemon.
container_engine() {
    local engine
    for engine in podman docker; do
        if "$engine" info &>/dev/null; then
            echo "$engine"
            return
        fi
    done
    return 1
}

# Fedora and Arch package QEMU's display devices apart from QEMU.
has_qemu() {
    [[ $(qemu-system-x86_64 -device help 2>/dev/null) == *'"virtio-vga"'* ]]
}

# install_host_packages OS_RELEASE_FILE: a C compiler, QEMU and a container engine, where they are missing.
install_host_packages() {
    local family install=() compiler=(gcc) qemu=(qemu-system-x86) missing=()
    # shellcheck source=/dev/null
    family=$(. "$1" 2>/dev/null && echo " ${ID:-} ${ID_LIKE:-} ") || true
    case $family in
    *" debian "* | *" ubuntu "*)
        install=(DEBIAN_FRONTEND=noninteractive sh -c 'apt-get update; apt-get install -y "$@"' sh)
        compiler+=(libc6-dev)
        ;;
    *" rhel "*) ;; # It is like Fedora, but has no qemu-system-x86.
    *" fedora "*) install=(dnf install -y) ;;
    *" arch "*)
        install=(pacman -S --needed --noconfirm)
        qemu+=(qemu-hw-display-virtio-gpu qemu-hw-display-virtio-vga)
        ;;
    esac
    command -v cc >/dev/null || missing+=("${compiler[@]}")
    has_qemu || missing+=("${qemu[@]}")
    container_engine >/dev/null || missing+=(podman)
    ((${#missing[@]})) || return 0
    ((${#install[@]})) || die "install your distribution's packages for these, and try again: ${missing[*]}"
    echo "Installing ${missing[*]}"
    "${as_root[@]}" "${install[@]}" "${missing[@]}" ||
        die "could not install ${missing[*]}; install them as root, and try again"
}

# For `fixture`. The sources go in and the disk comes out through pipes: a mounted folder would need
# an SELinux label, and Docker would leave root's files in it.
build_guest_in_container() {
    local engine tools image=${VMRUNNER_DEMO_IMAGE:-docker.io/library/debian:12-slim}
    engine=$(container_engine) ||
        die "the guest is built in a container, but neither \`podman info\` nor \`docker info\` works; mend one"
    mapfile -t tools < <(awk '$3 == "guest" && $1 !~ /^qemu/ {print $1}' "$project/scripts/lib/packages")
    # The guest's copies of the last two take their libraries from the system that builds it.
    tar -c -C "$project" scripts tests/guest |
        "$engine" run --rm -i --network=host -e DEBIAN_FRONTEND=noninteractive "$image" sh -ec '
            mkdir /src && cd /src
            {
                tar -x --no-same-owner
                apt-get -qq update
                apt-get -qq install -y --no-install-recommends "$@" >/dev/null
                scripts/build-guest
            } >&2
            cat target/fixtures/guest/guest.raw' sh "${tools[@]}" qemu-guest-agent eject >"$1/guest.raw" ||
        die "$engine could not build the guest in $image; VMRUNNER_DEMO_IMAGE names another image of Debian"
}
