#!/busybox sh
# shellcheck shell=dash
# The first process of a guest: mounts the host's files, runs /script, and powers off.

/busybox mkdir -p /bin /sbin /proc /dev /host
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /early/*.ko; do
    insmod "$module" 2> /dev/null
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run

# The kernel loads further modules through this, as the tests make devices.
cat > /sbin/modprobe << 'END'
#!/busybox sh
exec /busybox chroot /host /sbin/modprobe -C /dev/null -d "$(/busybox cat /kernel)" "$@"
END
chmod +x /sbin/modprobe
/sbin/modprobe -a virtio_net igb
# iptables-legacy would look for these among the host's modules.
/sbin/modprobe -q -a ip_tables ip6_tables

ip link set lo up
uname -r
dmesg -c > /dev/null
echo "guest ready"
status=0
run() {
    TMPDIR=/run PATH=/usr/sbin:/usr/bin:/sbin:/bin /busybox chroot /host \
        "$@" --include-ignored --test-threads=1 || status=1
}
# shellcheck source=/dev/null
. /script

dmesg -r | sed -n 's/^<[0-4]>/kernel warning: /p'
echo "guest finished with status $status"
poweroff -f
