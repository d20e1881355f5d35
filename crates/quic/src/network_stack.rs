//! Telling this network stack from every other that runs now.

use std::io;

/// One network namespace in one boot of one kernel.
///
/// Within it, the kernel gives an address and port to one server at a time. Any number of other
/// stacks may have the same address, as with a wildcard or with anycast. Off Linux, all stacks
/// look the same.
#[derive(Clone, Debug)]
pub(crate) struct NetworkStack {
    pub(crate) name: String,
}

impl NetworkStack {
    /// The stack of the calling thread.
    #[cfg(target_os = "linux")]
    pub(crate) fn current() -> io::Result<Self> {
        let read = || {
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            let namespace = std::fs::read_link("/proc/thread-self/ns/net")?;
            io::Result::Ok(format!("{} {}", boot.trim(), namespace.display()))
        };
        match read() {
            Ok(name) => Ok(Self { name }),
            Err(error) => {
                tracing::warn!(
                    "cannot identify this host ({error}), so after a crash its clients will wait \
                     for a time-out: let this process read /proc and /proc/sys"
                );
                Ok(Self { name: format!("{:02x?}", crate::random::random::<16>()?) })
            }
        }
    }

    /// The stack of the calling thread.
    #[cfg(not(target_os = "linux"))]
    pub(crate) fn current() -> io::Result<Self> {
        Ok(Self { name: String::new() })
    }
}
