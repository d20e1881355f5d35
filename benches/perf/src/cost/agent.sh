# shellcheck shell=dash
# Runs in the guest of `bench cost`: sets it up, and then obeys each line from the console.

/sbin/modprobe -a virtio_blk ext4 xsk_diag
mkdir /host/run/disk
mount -t ext4 /dev/vda /host/run/disk
echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6
# A role of qxdp-perf ends with its input, so servers read from a pipe that never closes.
mkfifo /silence

# Replaces the shell with a program of the host or of the disk.
become() {
    exec /busybox chroot /host /usr/bin/env --chdir=/run/disk TMPDIR=/run/disk/tmp \
        PATH=/run/disk:/usr/sbin:/usr/bin:/sbin:/bin "$@"
}

# Runs such a program to its end. It gets no terminal, on which it might draw a progress bar.
inside() {
    (become "$@") > /output 2>&1
    code=$?
    cat /output
    return "$code"
}

# Makes the NIC with this MAC address the only one that is up, and calls it `nic`.
choose_nic() {
    if ip link set nic down 2> /dev/null; then
        ip address flush dev nic
        inside ip link set nic name "$former_name"
    fi
    former_name=$(grep -l "$1" /host/sys/class/net/*/address | cut -d / -f 6)
    inside ip link set "$former_name" name nic && ip link set nic up
}

# Attaching XDP resets igb's link.
await_carrier() {
    until [ "$(cat /host/sys/class/net/nic/carrier)" = 1 ]; do
        sleep 0.1
    done
}

# Starts a server, and waits until it has printed its first argument.
start_server() {
    ready=$1
    shift
    : > /log
    become "$@" 0<> /silence >> /log 2>&1 &
    server=$!
    until grep -q "$ready" /log; do
        if ! kill -0 "$server" 2> /dev/null; then
            cat /log
            return 1
        fi
        sleep 0.1
    done
    await_carrier
}

stop_server() {
    kill -KILL "$server"
    wait "$server"
    rm -rf /host/run/disk/tmp/.tmp*
}

# Moves the clock on by a day, so that every file is old, and writes out dirty pages.
age_files() {
    date -s "@$(($(date +%s) + 86400))" > /dev/null && sync
}

stty -echo
echo "agent status 0"
while read -r line; do
    eval "$line" < /dev/null
    echo "agent status $?"
done
