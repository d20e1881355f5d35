//! The firewalls that hosts really run, each writing its own rules into one namespace.
//!
//! Installing them would start them on this machine. So `QXDP_FIREWALLS` names a folder into which
//! their Debian packages are unpacked, and a script sees that over `/usr` and `/etc`. All that they
//! write goes to memory that only the script sees.

use std::{env, io};

use crate::host::Host;

/// The packages that `QXDP_FIREWALLS` must hold.
pub const PACKAGES: [&str; 5] =
    ["fail2ban", "firewalld", "python3-firewall", "python3-nftables", "ufw"];

const OVERLAYS: &str = r#"
    mount --make-rprivate /
    for folder in /run /var/log; do mount -t tmpfs tmpfs $folder; done
    mkdir -p /run/etc /run/work /run/usr/lib
    cp -a "$UNPACKED/lib/ufw" /run/usr/lib
    mount -t overlay overlay -o "lowerdir=/run/usr:$UNPACKED/usr:/usr" /usr
    mount -t overlay overlay -o "lowerdir=$UNPACKED/etc:/etc,upperdir=/run/etc,workdir=/run/work" /etc
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin
    retry() { for try in $(seq 300); do "$@" && return; sleep 0.1; done; return 1; }
"#;

/// Enables ufw with its default policy, after these commands, such as `allow 443/udp`.
///
/// # Errors
///
/// Fails if `QXDP_FIREWALLS` is not set, or ufw refuses a command.
pub fn ufw(host: &Host, commands: &[&str]) -> io::Result<()> {
    let commands: String = commands.iter().map(|command| format!("ufw {command}; ")).collect();
    let setup = "cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw";
    run(host, &format!("{setup}; {commands} ufw --force enable"))
}

/// Leaves the rules of firewalld's default zone, after `firewall-cmd` has run with `arguments`.
///
/// # Errors
///
/// Fails if `QXDP_FIREWALLS` is not set, or firewalld does not start or refuses the arguments.
pub fn firewalld(host: &Host, arguments: &str) -> io::Result<()> {
    let script = format!(
        r#"echo '<busconfig><listen>unix:path=/run/bus</listen><policy context="default">
            <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
        </policy></busconfig>' > /run/bus.conf
        export DBUS_SYSTEM_BUS_ADDRESS=unix:path=/run/bus
        dbus-daemon --config-file /run/bus.conf --nofork > /dev/null 2>&1 & bus=$!
        trap 'kill -KILL $daemon $bus' EXIT
        retry test -S /run/bus
        firewalld --nofork --nopid --log-target console > /dev/null 2>&1 & daemon=$!
        retry firewall-cmd --state
        firewall-cmd {arguments}"#
    );
    run(host, &script)
}

/// Has a jail of fail2ban's ban an address from a UDP port, by an action such as `nftables`.
///
/// # Errors
///
/// Fails if `QXDP_FIREWALLS` is not set, or the ban does not reach the rules.
pub fn fail2ban(host: &Host, action: &str, port: u16, banned: &str) -> io::Result<()> {
    let script = format!(
        r#"rm /etc/fail2ban/jail.d/*; mkdir /run/fail2ban; touch /var/log/jail
        printf '[Definition]\ndbfile = None\n' > /etc/fail2ban/fail2ban.local
        printf '%s\n' '[jail]' 'enabled = true' 'filter =' 'failregex = ^ <HOST>' \
            'logpath = /var/log/jail' 'protocol = udp' 'port = {port}' 'banaction = {action}' \
            > /etc/fail2ban/jail.local
        fail2ban-server -f > /dev/null 2>&1 & daemon=$!
        trap 'kill -KILL $daemon' EXIT
        retry fail2ban-client status jail
        fail2ban-client set jail banip {banned}
        retry sh -c '(nft list ruleset; ipset list) 2>&1 | grep -qF {banned}'"#
    );
    run(host, &script)
}

/// Adds what Docker Engine adds for its default bridge, and for a container that publishes a port.
///
/// # Errors
///
/// Fails if `iptables` is missing, or the host already has these chains.
pub fn docker(host: &Host, published_udp_port: u16) -> io::Result<()> {
    let script = format!(
        "container=198.18.0.2
        nat() {{ iptables -t nat \"$@\"; }}
        nat -N DOCKER
        nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
        nat -A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
        nat -A POSTROUTING -s 198.18.0.0/16 ! -o docker0 -j MASQUERADE
        nat -A DOCKER -i docker0 -j RETURN
        nat -A DOCKER ! -i docker0 -p 17 --dport {published_udp_port} -j DNAT --to-destination $container
        iptables -t raw -A PREROUTING -d $container ! -i docker0 -j DROP
        iptables -P FORWARD DROP
        iptables -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
    );
    host.try_run(&script).map(drop)
}

fn run(host: &Host, script: &str) -> io::Result<()> {
    let missing = |_| io::Error::other("QXDP_FIREWALLS is not set: run this through `cargo xtask`");
    let unpacked = env::var("QXDP_FIREWALLS").map_err(missing)?.replace('\'', r"'\''");
    host.try_run(&format!("UNPACKED='{unpacked}'\n{OVERLAYS}\n{script}")).map(drop)
}
