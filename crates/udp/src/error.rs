//! Why an interface or a socket could not be set up.

use std::{io, net::SocketAddr};

use qxdp_engine::UnknownWait;

use crate::modes::XdpMode;

/// A failure to set up. Each message names the cause and the fix, and includes any inner error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// No interface has this name.
    #[error("there is no interface named {name:?}: use one of {}", .available.join(", "))]
    #[non_exhaustive]
    NoSuchInterface { name: String, available: Vec<String> },

    /// The name `auto` found no device.
    #[error(
        "the interface `auto` needs a default route by an Ethernet device, and there is none: \
         name the interface that `ip route` shows"
    )]
    NoDefaultRoute,

    /// This build has only kernel sockets, and was asked for something that needs more.
    #[error(
        "{what} needs AF_XDP, which is missing off Linux and with `--cfg quinn_xdp_kernel_only`: {advice}"
    )]
    #[non_exhaustive]
    KernelOnly { what: &'static str, advice: &'static str },

    /// The interface does not carry Ethernet frames.
    #[error(
        "{name} is not an Ethernet interface: name the Ethernet device that carries the traffic \
         (loopback and tunnels are served through the kernel anyway)"
    )]
    #[non_exhaustive]
    NotEthernet { name: String },

    /// The thread lacks capabilities.
    #[error(
        "AF_XDP needs {}, which this process lacks: run it as root, or run \
         `sudo setcap cap_net_raw,cap_net_admin,cap_bpf+ep PROGRAM`",
        .missing.join(" and ")
    )]
    #[non_exhaustive]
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
    #[non_exhaustive]
    LockedMemory { needed: usize, limit: usize },

    /// Another XDP program has the interface.
    #[error("{name} already runs the XDP program {program}: {advice}")]
    #[non_exhaustive]
    Occupied { name: String, program: String, advice: String },

    /// Another AF_XDP socket has one of the queues.
    #[error(
        "another AF_XDP socket holds queue {queue} of {name}: stop the process that owns it, or choose other queues"
    )]
    #[non_exhaustive]
    QueueBusy { name: String, queue: u32 },

    /// A forced mode does not work on this interface.
    #[error("{name} cannot run in {mode} mode, because {reason}: use the mode `auto`")]
    #[non_exhaustive]
    Mode { name: String, mode: XdpMode, reason: String },

    /// An option or an argument is out of range, or conflicts with another.
    #[error("{0}")]
    #[non_exhaustive]
    Invalid(String),

    /// The address could not be bound.
    #[error("cannot bind {address}: {error}{}", bind_advice(.error, .address))]
    #[non_exhaustive]
    Bind {
        address: SocketAddr,
        #[source]
        error: io::Error,
    },

    /// A socket was made outside a tokio runtime.
    #[error("a socket needs a tokio runtime: make it inside `block_on` or a task")]
    NoRuntime,

    /// A system call failed for another reason.
    #[error("cannot {action}: {error}")]
    #[non_exhaustive]
    System {
        action: &'static str,
        #[source]
        error: io::Error,
    },
}

impl Error {
    /// Names the action that a system call was part of.
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| Self::System { action, error }
    }
}

impl From<UnknownWait> for Error {
    fn from(error: UnknownWait) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Bind { error, .. } | Error::System { error, .. } => error.kind(),
            Error::NoSuchInterface { .. } | Error::NoDefaultRoute => io::ErrorKind::NotFound,
            Error::Capabilities { .. } | Error::UserNamespace => io::ErrorKind::PermissionDenied,
            Error::LockedMemory { .. } => io::ErrorKind::OutOfMemory,
            Error::Occupied { .. } | Error::QueueBusy { .. } => io::ErrorKind::ResourceBusy,
            Error::KernelOnly { .. } | Error::NotEthernet { .. } | Error::Mode { .. } => {
                io::ErrorKind::Unsupported
            }
            Error::Invalid(_) => io::ErrorKind::InvalidInput,
            Error::NoRuntime => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

fn bind_advice(error: &io::Error, address: &SocketAddr) -> String {
    match error.kind() {
        _ if !cfg!(target_os = "linux") => String::new(),
        io::ErrorKind::AddrInUse => format!(
            ": choose another port, or stop the process that `ss -ulpn sport = {}` shows",
            address.port()
        ),
        io::ErrorKind::AddrNotAvailable => ": use an address that `ip address` shows".into(),
        io::ErrorKind::PermissionDenied => {
            ": use a port from 1024 up, or grant CAP_NET_BIND_SERVICE".into()
        }
        _ => String::new(),
    }
}
