//! Why a device could not be attached to.

use std::io;

use crate::options::XdpMode;

/// A failure to set up. Each message names the cause and the fix, and includes any inner error.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// No interface has this name.
    #[error("there is no interface named {name:?}: use one of {}", .available.join(", "))]
    NoSuchInterface { name: String, available: Vec<String> },

    /// `auto` found no device to take.
    #[error(
        "the interface `auto` needs a default route by an Ethernet device, and there is none: \
         name the interface that `ip route` shows"
    )]
    NoDefaultRoute,

    /// The interface does not carry Ethernet frames.
    #[error(
        "{name} is not an Ethernet interface: name the Ethernet device that carries the traffic \
         (loopback and tunnels are served through the kernel anyway)"
    )]
    NotEthernet { name: String },

    /// The thread lacks capabilities.
    #[error(
        "AF_XDP needs {}, which this process lacks: run it as root, or run \
         `sudo setcap cap_net_raw,cap_net_admin,cap_bpf+ep PROGRAM`",
        .missing.join(" and ")
    )]
    Capabilities { missing: Vec<&'static str> },

    /// The process is in a user namespace, whose capabilities cannot load an XDP program.
    #[error(
        "AF_XDP needs CAP_BPF on the host, and this process is in a user namespace: run it outside \
         one (a rootful container with `--userns=host`, `hostUsers: true` in Kubernetes, or \
         PrivateUsers=no under systemd)"
    )]
    UserNamespace,

    /// The frames could not be locked in memory.
    #[error(
        "cannot lock {} KiB for frames, because RLIMIT_MEMLOCK is {} KiB for all of this user's \
         processes: raise it (`ulimit -l`, or LimitMEMLOCK= under systemd), or lift it with \
         `sudo setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep PROGRAM`",
        .needed / 1024, .limit / 1024
    )]
    LockedMemory { needed: usize, limit: usize },

    /// Another XDP program has the interface.
    #[error("{name} already runs the XDP program {program}: {advice}")]
    Occupied { name: String, program: String, advice: String },

    /// Another AF_XDP socket has one of the queues.
    #[error(
        "another AF_XDP socket holds queue {queue} of {name}: stop the process that owns it, or choose other queues"
    )]
    QueueBusy { name: String, queue: u32 },

    /// A forced mode does not work on this interface.
    #[error("{name} cannot run in {mode} mode, because {reason}: use the mode `auto`")]
    Mode { name: String, mode: XdpMode, reason: String },

    /// An option or an argument is out of range, or conflicts with another.
    #[error("{0}")]
    Invalid(String),

    /// A system call failed for another reason.
    #[error("cannot {action}: {error}")]
    System { action: &'static str, error: io::Error },
}

impl Error {
    /// Names the action that a system call was part of.
    pub fn system(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| Self::System { action, error }
    }
}
