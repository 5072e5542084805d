# Debian's official cloud image with an SSH login. It needs neither root nor a bridge.
# Copy this file into a folder for the VM, put your public key in, and then:
#
#   vmrunner -c cloud-image.yaml &
#   vmrunner wait -c cloud-image.yaml --pid $! --port 22 --timeout 15m &&
#       ssh -p 2222 debian@127.0.0.1
#
# docs/cloud-images.md has the details.
apiVersion: vmoperator.jdrupes.org/v1
kind: VirtualMachine
metadata:
  name: debian # also the guest's host name
spec:
  vm:
    currentCpus: 2
    maximumRam: 2Gi
    disks:
      # The first start makes the file from the source. Later starts use it as it is.
      - file: debian.qcow2
        source: https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2
        # `latest` changes. To pin an image, name a dated folder and add its `sha512` from SHA512SUMS.
        size: 20Gi # sparse; raise it to grow the disk at the next start
    networks:
      - user:
          forwards:
            - hostPort: 2222 # on 127.0.0.1; 0 takes a free port, which `vmrunner status` shows
              guestPort: 22
  cloudInit:
    userData: |
      #cloud-config
      ssh_authorized_keys:
        - ssh-ed25519 AAAA... # the line in ~/.ssh/id_ed25519.pub
      # The guest agent, for `vmrunner exec` and `vmrunner wait booted`.
      packages: [qemu-guest-agent]
      runcmd:
        - systemctl start qemu-guest-agent
