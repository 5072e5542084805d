# shellcheck shell=bash
# Sourced after fixtures.sh by the scripts that make a small Linux system in the folder `root`.

# Unpacks Debian 12's kernel into `kernel`, copies it to `vmlinuz`, and sets $kernel_version.
# It is Debian 12's on every host: under TCG, Debian 13's makes no room for added CPUs. And it is
# not the cloud kernel, which has no AHCI for CDs, no display driver and no 9p.
unpack_kernel() {
    local package suite_options=()
    grep -qx VERSION_CODENAME=bookworm /etc/os-release || use_suite bookworm
    package=$(apt-cache "${suite_options[@]}" depends linux-image-amd64 | awk '/Depends: linux-image-/ && !n++ {print $2}')
    unpack kernel "${suite_options[@]}" "$package"
    kernel_version=${package#linux-image-}
    cp "kernel/boot/vmlinuz-$kernel_version" vmlinuz
}

# copy_modules MODULE...: these, and those that they need.
copy_modules() {
    local folder=root/lib/modules/$kernel_version
    depmod -b kernel "$kernel_version"
    mkdir -p "$folder"
    modprobe -C /dev/null -d kernel -S "$kernel_version" --show-depends -a "$@" |
        awk '$1 == "insmod" {print $2}' | sort -u | xargs cp -t "$folder"
    touch "$folder"/modules.{order,builtin,builtin.modinfo}
    depmod -b root "$kernel_version"
}

# From busybox-static, unpacked into `packages`. It replaces no file that is there.
copy_busybox() {
    local applet
    mkdir -p root/{bin,dev,proc,sys,run,tmp,mnt}
    cp "$(find packages -type f -name busybox -path '*bin/*')" root/bin/
    for applet in $(root/bin/busybox --list); do
        [[ -e root/bin/$applet ]] || ln -s busybox "root/bin/$applet"
    done
}

pack_initrd() {
    (cd root && find . | cpio -o -H newc -R 0:0 --quiet) | zstd -q -9 >initrd
}
