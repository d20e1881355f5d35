//! Why an interface or a socket could not be set up.

use std::{io, net::SocketAddr};

use qxdp_base::Error as Device;

use crate::modes::XdpMode;

/// A failure to set up. Each message names the cause and the fix, and includes any inner error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// No interface has this name.
    #[error("{}", Device::NoSuchInterface { name: name.clone(), available: available.clone() })]
    #[non_exhaustive]
    NoSuchInterface { name: String, available: Vec<String> },

    /// The name `auto` found no device.
    #[error("{}", Device::NoDefaultRoute)]
    NoDefaultRoute,

    /// This build has only kernel sockets, and was asked for something that needs more.
    #[error(
        "{what} needs AF_XDP, which is missing off Linux and with `--cfg quinn_xdp_kernel_only`: {advice}"
    )]
    #[non_exhaustive]
    KernelOnly { what: &'static str, advice: &'static str },

    /// The interface does not carry Ethernet frames.
    #[error("{}", Device::NotEthernet { name: name.clone() })]
    #[non_exhaustive]
    NotEthernet { name: String },

    /// The thread lacks capabilities.
    #[error("{}", Device::Capabilities { missing: missing.clone() })]
    #[non_exhaustive]
    Capabilities { missing: Vec<&'static str> },

    /// The process is in a user namespace, whose capabilities cannot load an XDP program.
    #[error("{}", Device::UserNamespace)]
    UserNamespace,

    /// The frames could not be locked in memory.
    #[error("{}", Device::LockedMemory { needed: *needed, limit: *limit })]
    #[non_exhaustive]
    LockedMemory { needed: usize, limit: usize },

    /// Another XDP program has the interface.
    #[error("{name} already runs the XDP program {program}: {advice}")]
    #[non_exhaustive]
    Occupied { name: String, program: String, advice: String },

    /// Another AF_XDP socket has one of the queues.
    #[error("{}", Device::QueueBusy { name: name.clone(), queue: *queue })]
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
    pub(crate) fn check_namespace(is_in_another: bool) -> Result<(), Self> {
        let problem =
            "the socket is in another network namespace: make it where the interface was opened";
        if is_in_another { Err(Self::Invalid(problem.into())) } else { Ok(()) }
    }

    pub(crate) fn check_worker(worker: Option<usize>, workers: usize) -> Result<(), Self> {
        match worker.filter(|&worker| worker >= workers) {
            None => Ok(()),
            Some(worker) => Err(Self::Invalid(format!(
                "there is no worker {worker}: open the interface with more than {workers}"
            ))),
        }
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
