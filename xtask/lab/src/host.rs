//! One network namespace.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
    process::{self, Command, Stdio},
    sync::Arc,
};

use rustix::{
    process::Pid,
    thread::{CpuSet, sched_setaffinity},
};

use crate::sys;

/// A network namespace with its loopback device up. Clones refer to the same one.
#[derive(Clone, Debug)]
pub struct Host(Arc<OwnedFd>);

impl Host {
    /// Makes a namespace.
    ///
    /// # Errors
    ///
    /// Fails without root, or if `ip` is missing.
    pub fn new() -> io::Result<Self> {
        let explain = |error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("cannot make a network namespace ({error}): run as root"),
            )
        };
        let host = Self(Arc::new(sys::new_namespace().map_err(explain)?));
        // Duplicate address detection would hold up link-local addresses for a second.
        host.try_run("ip link set lo up; echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad")?;
        Ok(host)
    }

    /// Runs `work` on this thread, inside the namespace. Sockets and threads made there stay there.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return(OwnedFd);

        impl Drop for Return {
            fn drop(&mut self) {
                sys::enter(&self.0).expect("cannot leave the namespace");
            }
        }

        let _return =
            Return(sys::current_namespace().expect("cannot open this thread's namespace"));
        self.enter();
        work()
    }

    /// Moves this thread into the namespace for good.
    pub fn enter(&self) {
        sys::enter(&self.0).expect("cannot enter the namespace");
    }

    /// A command that runs in the namespace, and dies with the thread that starts it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = std::env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{path}:/usr/sbin:/sbin"));
        // The namespace has no way to the machine's proxy.
        command.env("no_proxy", "*");
        sys::confine(&mut command, self.0.clone());
        command
    }

    /// Like [`command`](Self::command), on one core.
    pub fn pinned_command(&self, core: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command("taskset");
        command.args(["-c", &core.to_string()]).arg(program);
        command
    }

    /// Runs a shell script that stops at its first failure, and returns its output.
    ///
    /// # Errors
    ///
    /// Fails with the script's standard error if the script does.
    pub fn try_run(&self, script: &str) -> io::Result<String> {
        let output = self.command("sh").args(["-ec", script]).stdin(Stdio::null()).output()?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            return Err(io::Error::other(format!("`{script}` failed: {}", stderr.trim())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Like [`try_run`](Self::try_run), but panics on failure.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        match self.try_run(script) {
            Ok(output) => output,
            Err(error) => panic!("{error}"),
        }
    }

    /// A path that names the namespace to `ip` and `nsenter`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    /// Joins this host to `peer` with a veth pair.
    ///
    /// # Errors
    ///
    /// Fails if either name is taken.
    pub fn connect(
        &self,
        device: &str,
        peer: &Self,
        peer_device: &str,
        queues: u32,
    ) -> io::Result<()> {
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        let peer = peer.path();
        let script = format!(
            "ip link add {device} {queues} type veth peer name {peer_device} {queues} netns {peer}"
        );
        self.try_run(&script).map(drop)
    }

    /// Gives a device addresses, and brings it up.
    ///
    /// # Errors
    ///
    /// Fails if there is no such device, or it already has one of the addresses.
    pub fn configure(&self, device: &str, addresses: &[&str]) -> io::Result<()> {
        let mut script = String::new();
        for address in addresses {
            let flags = if address.contains(':') { "nodad" } else { "" };
            script += &format!("ip address add {address} dev {device} {flags}; ");
        }
        self.try_run(&format!("{script}ip link set {device} up")).map(drop)
    }

    /// Waits until every device that is up has a carrier and has been started.
    ///
    /// # Errors
    ///
    /// Fails if a device has no carrier after 30 seconds.
    pub fn wait_for_carrier(&self) -> io::Result<()> {
        // The kernel handles link events once a second, unless someone reads the carrier.
        let script = "
            for try in $(seq 1500); do
                cat /sys/class/net/*/carrier > /dev/null 2>&1 || :
                ip -o link show up | grep -qE 'state (DOWN|LOWERLAYERDOWN)' || exit 0
                sleep 0.02
            done
            echo 'a link has no carrier' >&2
            exit 1";
        self.try_run(script).map(drop)
    }

    /// The UDP datagrams that this host's kernel has received and sent. AF_XDP adds to neither.
    pub fn kernel_udp_datagrams(&self) -> (u64, u64) {
        let sum = |name| {
            self.kernel_counter(&format!("Udp{name}")) + self.kernel_counter(&format!("Udp6{name}"))
        };
        (sum("InDatagrams"), sum("OutDatagrams"))
    }

    /// One of the kernel's counters, named as by `nstat`.
    pub fn kernel_counter(&self, name: &str) -> u64 {
        let output = self.run(&format!("nstat --ignore --noupdate --zeros {name}"));
        let value = output
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        value.unwrap_or_else(|| panic!("the kernel has no counter {name}"))
    }

    /// One of a device's statistics, such as `tx_packets`.
    ///
    /// # Errors
    ///
    /// Fails if there is no such device or statistic.
    pub fn device_counter(&self, device: &str, name: &str) -> io::Result<u64> {
        let text = self.try_run(&format!("cat /sys/class/net/{device}/statistics/{name}"))?;
        text.trim().parse().map_err(io::Error::other)
    }

    /// One of the kernel's counters for UDP over IPv4, such as `InDatagrams`.
    ///
    /// This starts no process, so it does not disturb a measurement that is going on.
    ///
    /// # Errors
    ///
    /// Fails if there is no such counter.
    pub fn udp_counter(&self, name: &str) -> io::Result<u64> {
        let snmp = self.within(|| fs::read_to_string("/proc/thread-self/net/snmp"))?;
        // The first line for a protocol has the counters' names, and the second their values.
        let mut lines = snmp.lines().filter(|line| line.starts_with("Udp:"));
        let names = lines.next().unwrap_or_default().split(' ');
        let values = lines.next().unwrap_or_default().split(' ');
        let value = names.zip(values).find(|&(other, _)| other == name);
        let value = value.and_then(|(_, value)| value.parse().ok());
        value.ok_or_else(|| io::Error::other(format!("the kernel has no counter {name}")))
    }

    /// The packets that full UDP sockets and devices have dropped, as when a reader lacks a core.
    ///
    /// # Errors
    ///
    /// Fails if `/proc` does not have the counters.
    pub fn busy_drops(&self) -> io::Result<u64> {
        const TITLE_LINES: usize = 2;
        /// The column with the packets that a device could not send.
        const TX_DROP_COLUMN: usize = 12;

        let devices = self.within(|| fs::read_to_string("/proc/thread-self/net/dev"))?;
        let mut drops = self.udp_counter("RcvbufErrors")?;
        for device in devices.lines().skip(TITLE_LINES) {
            let count = device.split_whitespace().nth(TX_DROP_COLUMN).unwrap_or_default();
            drops += count.parse::<u64>().map_err(io::Error::other)?;
        }
        Ok(drops)
    }

    /// The id of the XDP program on a device.
    pub fn xdp_program(&self, device: &str) -> Option<u32> {
        let link = self.run(&format!("ip -d link show {device}"));
        let (_, rest) = link.split_once("prog/xdp")?.1.split_once("id ")?;
        rest.split_whitespace().next()?.parse().ok()
    }

    /// Gives a device's receiving its own kernel threads, pinned to `core`, and returns their ids.
    ///
    /// Attaching XDP can replace these threads, so call this afterwards.
    ///
    /// # Errors
    ///
    /// Fails if the device has no NAPI instance, as a veth without GRO or XDP has none.
    pub fn pin_napi(&self, device: &str, core: usize) -> io::Result<Vec<u32>> {
        // Threads of different namespaces have the same names, so look for the new ones.
        let switch =
            |value| self.try_run(&format!("echo {value} > /sys/class/net/{device}/threaded"));
        switch(0)?;
        let before = napi_threads(device)?;
        switch(1)?;
        let threads: Vec<u32> = napi_threads(device)?.difference(&before).copied().collect();
        let mut cores = CpuSet::new();
        cores.set(core);
        for pid in threads.iter().filter_map(|&pid| Pid::from_raw(pid as i32)) {
            sched_setaffinity(Some(pid), &cores)?;
        }
        if threads.is_empty() {
            return Err(io::Error::other(format!("cannot find the NAPI threads of {device}")));
        }
        Ok(threads)
    }
}

fn napi_threads(device: &str) -> io::Result<HashSet<u32>> {
    let prefix = format!("napi/{device}-");
    let pids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let named = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with(&prefix))
    };
    Ok(pids.filter(named).collect())
}
