//! A guest whose instructions are counted. Each of its NICs is a tap in a private namespace.

use std::{
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::{Child, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use qxdp_lab::{Host, SERVER_V4};

use super::{cases::Nic, monitor::Monitor};
use crate::vm::{
    debian::Kernel,
    machine::{self, BOOT_ATTEMPTS, VIRTIO},
};

/// Where a server in the guest listens.
pub(super) const INSIDE: SocketAddr = SocketAddr::new(SERVER_V4, 4433);
/// The address of the tap that is in use.
pub(super) const OUTSIDE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// For a boot or a command. Counting slows the emulator, above all on a busy machine.
const PATIENCE: Duration = Duration::from_secs(300);
/// Without the string instructions' flags, a copy counts by the word and not by the byte.
const COUNTING: &str = "-smp 1 -icount shift=1 -cpu max,erms=off,fsrm=off";

pub(super) struct Guest {
    /// The namespace at the other end of the cables.
    pub(super) outside: Host,
    console: Console,
    monitor: Monitor,
    nic: Option<Nic>,
}

impl Guest {
    pub(super) fn boot(scratch: &Path, tools: &Path, kernel: &Kernel, disk: &Path) -> Result<Self> {
        let initramfs = machine::initramfs(scratch, tools, kernel, include_str!("agent.sh"))?;
        let (outside, socket) = (Host::new()?, scratch.join("monitor"));
        outside.try_run("echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6")?;

        let mut qemu = outside.command(machine::emulator(tools));
        machine::configure(&mut qemu, tools, kernel, &initramfs)?;
        qemu.args(COUNTING.split(' ')).stdin(Stdio::piped());
        qemu.args(["-qmp", &format!("unix:{},server=on,wait=off", socket.display())]);
        qemu.args([
            "-drive",
            &format!("file={},format=raw,if=virtio,cache=unsafe", disk.display()),
        ]);
        for (nic, model) in [(Nic::Igb, "igb"), (Nic::Virtio, VIRTIO)] {
            let (id, tap, mac) = (nic as u8, tap(nic), mac(nic));
            // The guest is slow, and the long queue keeps what is sent to it from being dropped.
            outside.try_run(&format!(
                "ip tuntap add {tap} mode tap vnet_hdr; ip link set {tap} txqueuelen 30000 up"
            ))?;
            qemu.args(["-netdev", &format!("tap,id={tap},ifname={tap},script=no,downscript=no")]);
            qemu.args(["-device", &format!("pcie-root-port,id=port{id},chassis={}", id + 1)]);
            qemu.args([
                "-device",
                &format!("{model},netdev={tap},bus=port{id},romfile=,mac={mac}"),
            ]);
        }

        for _ in 0..BOOT_ATTEMPTS {
            let mut console = Console::new(qemu.spawn().context("cannot start QEMU")?)?;
            match console.await_status() {
                Ok(_) => {
                    let monitor = Monitor::connect(&socket)?;
                    return Ok(Self { outside, console, monitor, nic: None });
                }
                Err(error) => eprintln!("the guest did not boot: {error:#}"),
            }
        }
        bail!("the guest did not boot in {BOOT_ATTEMPTS} attempts")
    }

    /// Runs a line in the shell of `agent.sh`, and returns its output.
    pub(super) fn run(&mut self, line: &str) -> Result<String> {
        let input = self.console.qemu.stdin.as_mut().context("no console")?;
        writeln!(input, "{line}").context("the guest has ended")?;
        self.console.await_status().with_context(|| format!("`{line}` in the guest"))
    }

    pub(super) fn instructions(&mut self) -> Result<u64> {
        self.monitor.instructions()
    }

    /// Those of virtio-net's receive queues and transmit queues, and those of the timer.
    pub(super) fn interrupts(&mut self) -> Result<[u64; 3]> {
        let table = self.run("cat /proc/interrupts")?;
        Ok(["-input.", "-output.", "Local timer"].map(|kind| {
            let rows = table.lines().filter(|row| row.contains(kind));
            rows.filter_map(|row| row.split_whitespace().nth(1)?.parse::<u64>().ok()).sum()
        }))
    }

    /// Moves both addresses to the cable of this NIC, which the guest then calls `nic`.
    pub(super) fn connect(&mut self, nic: Nic, segments: bool) -> Result<()> {
        if self.nic != Some(nic) {
            if let Some(former) = self.nic.replace(nic) {
                self.outside.try_run(&format!("ip address flush dev {}", tap(former)))?;
            }
            let (tap, mac, inside) = (tap(nic), mac(nic), INSIDE.ip());
            // The guest's clock and the host's differ, so neighbours must not expire.
            let tap_mac = self.outside.try_run(&format!(
                "ip address add {OUTSIDE}/24 dev {tap}
                 ip neighbour replace {inside} lladdr {mac} dev {tap}
                 cat /sys/class/net/{tap}/address"
            ))?;
            self.run(&format!(
                "choose_nic {mac} && ip address add {inside}/24 dev nic && await_carrier && \
                 inside ip neighbour replace {OUTSIDE} lladdr {} dev nic",
                tap_mac.trim()
            ))?;
        }
        // QEMU's igb offers to segment UDP, but garbles it.
        let state = if segments { "on" } else { "off" };
        let features = self.run(&format!(
            "inside ethtool -K nic tx-udp-segmentation {state}; inside ethtool -k nic | grep tx-udp-seg"
        ))?;
        ensure!(
            features.contains(&format!("tx-udp-segmentation: {state}")),
            "cannot turn {state} the NIC's UDP segmentation, which needs Linux 6.2 on the host"
        );
        Ok(())
    }

    /// Totals of both directions since the guest started.
    pub(super) fn traffic(&mut self) -> Result<Traffic> {
        let tap = tap(self.nic.context("no NIC is connected")?);
        let statistic = |name| {
            let text = self.outside.try_run(&format!("cat /sys/class/net/{tap}/statistics/{name}"));
            anyhow::Ok(text?.trim().parse::<u64>()?)
        };
        let (sent_bytes, sent_packets) = (statistic("rx_bytes")?, statistic("rx_packets")?);
        let received_packets = statistic("tx_packets")?;
        let kernel_datagrams = udp_datagrams(&self.run("grep Udp: /proc/net/snmp")?)
            .context("cannot read the guest's UDP counters")?;
        Ok(Traffic { sent_bytes, sent_packets, received_packets, kernel_datagrams })
    }
}

/// What crossed the cable, as seen from the guest.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) sent_bytes: u64,
    pub(super) sent_packets: u64,
    pub(super) received_packets: u64,
    /// The datagrams that the guest's own UDP stack handled. AF_XDP adds none.
    pub(super) kernel_datagrams: u64,
}

impl Traffic {
    pub(super) fn since(self, start: Self) -> Self {
        Self {
            sent_bytes: self.sent_bytes - start.sent_bytes,
            sent_packets: self.sent_packets - start.sent_packets,
            received_packets: self.received_packets - start.received_packets,
            kernel_datagrams: self.kernel_datagrams - start.kernel_datagrams,
        }
    }

    pub(super) fn check_took_xdp(self) -> Result<()> {
        let (kernel, all) = (self.kernel_datagrams, self.sent_packets + self.received_packets);
        ensure!(100 * kernel < all, "the run is void: {kernel} of {all} packets took the kernel");
        Ok(())
    }
}

/// QEMU, and the lines that its guest prints. Dropping it ends QEMU.
struct Console {
    qemu: Child,
    lines: Receiver<Vec<u8>>,
}

impl Console {
    fn new(mut qemu: Child) -> Result<Self> {
        let (sender, lines) = mpsc::channel();
        let output = BufReader::new(qemu.stdout.take().context("no console")?);
        thread::spawn(move || {
            output.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { qemu, lines })
    }

    /// Returns what the guest prints before the agent's next status, if that is 0.
    fn await_status(&mut self) -> Result<String> {
        let (mut output, started) = (String::new(), Instant::now());
        while let Ok(line) = self.lines.recv_timeout(PATIENCE.saturating_sub(started.elapsed())) {
            let line = String::from_utf8_lossy(&line);
            if let Some((_, status)) = line.trim_end().split_once("agent status ") {
                ensure!(status == "0", "it failed with status {status}:\n{output}");
                return Ok(output);
            }
            output += line.trim_end();
            output.push('\n');
        }
        bail!("it hung or died:\n{output}")
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        _ = self.qemu.kill();
        _ = self.qemu.wait();
    }
}

fn tap(nic: Nic) -> String {
    format!("tap{}", nic as u8)
}

fn mac(nic: Nic) -> String {
    format!("02:00:00:00:00:0{}", nic as u8)
}

/// Adds up the datagrams in and out, from the text of `/proc/net/snmp`.
fn udp_datagrams(snmp: &str) -> Option<u64> {
    let mut rows = snmp.lines().filter_map(|line| line.strip_prefix("Udp: "));
    let columns = rows.next()?.split(' ').zip(rows.next()?.split(' '));
    let counts = columns.filter(|(name, _)| name.ends_with("Datagrams"));
    counts.map(|(_, count)| count.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_void_once_the_kernel_has_handled_one_packet_in_a_hundred() {
        let snmp = "Udp: InDatagrams NoPorts InErrors OutDatagrams\nUdp: 3 500 0 7\n";
        let kernel_datagrams = udp_datagrams(snmp).unwrap();
        let check = |sent_packets| {
            Traffic { sent_packets, kernel_datagrams, ..Traffic::default() }.check_took_xdp()
        };
        check(1001).unwrap();
        assert!(check(1000).unwrap_err().to_string().contains("10 of 1000"));
        assert_eq!(udp_datagrams("grep: no such file"), None);
    }
}
