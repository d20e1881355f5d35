//! The Unix socket at which a new process finds the old one, and who may use it.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::{fd::OwnedFd, unix::fs::FileTypeExt},
    path::Path,
    thread,
    time::Duration,
};

use rustix::{
    fs::{Mode, fchmod},
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt},
    process::geteuid,
};

use super::channel::ANSWER_TIMEOUT;
use crate::invalid_input;

const BACKLOG: i32 = 64;

pub(super) enum Rendezvous {
    /// A connection to the process that listens there.
    Connected(OwnedFd),
    /// Nobody listened there, and now this socket does.
    Listening(OwnedFd),
}

pub(super) fn connect_or_listen(path: &Path) -> io::Result<Rendezvous> {
    let address = SocketAddrUnix::new(path).ok().filter(|_| path.file_name().is_some());
    let address = address.ok_or_else(|| {
        invalid_input("it cannot name a Unix socket: choose a file's path of up to 107 bytes")
    })?;
    let _folder_lock = lock_folder(path);
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(ANSWER_TIMEOUT))?;
    match net::connect(&socket, &address) {
        Ok(()) => {
            // Whoever listens chooses our keys and sockets, so we must be able to trust them.
            let ours = geteuid();
            let theirs = sockopt::socket_peercred(&socket)?.uid;
            if !ours.is_root() && !theirs.is_root() && theirs != ours {
                return Err(other_user());
            }
            return Ok(Rendezvous::Connected(socket));
        }
        Err(Errno::NOENT) => {}
        // A process that has ended leaves its socket's file behind.
        Err(Errno::CONNREFUSED) if fs::symlink_metadata(path)?.file_type().is_socket() => {
            fs::remove_file(path)?
        }
        Err(Errno::CONNREFUSED) => {
            return Err(invalid_input("it is not a socket: choose another path"));
        }
        Err(Errno::PROTOTYPE) => {
            return Err(invalid_input(
                "another kind of program listens there: choose another path",
            ));
        }
        Err(Errno::ACCESS) => return Err(other_user()),
        Err(error) => return Err(error.into()),
    }
    // The file gets this mode as it is made.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &address).map_err(|error| {
        let error = io::Error::from(error);
        io::Error::new(
            error.kind(),
            format!("{error}: choose a folder that exists, and that this user may write to"),
        )
    })?;
    listen(&socket)?;
    Ok(Rendezvous::Listening(socket))
}

/// Listening again makes this process the one whose credentials a successor sees.
pub(super) fn listen(listener: &OwnedFd) -> io::Result<()> {
    rustix::io::ioctl_fionbio(listener, true)?;
    Ok(net::listen(listener, BACKLOG)?)
}

/// Admits the same user and root, whatever the file's mode has been changed to.
pub(super) fn admit(connection: &OwnedFd) -> io::Result<()> {
    let ours = geteuid();
    let theirs = sockopt::socket_peercred(connection)?.uid;
    if theirs == ours || theirs.is_root() {
        return Ok(());
    }
    let problem = format!(
        "user {} may not take over from user {}: run as that user or as root",
        theirs.as_raw(),
        ours.as_raw()
    );
    Err(io::Error::new(io::ErrorKind::PermissionDenied, problem))
}

/// Keeps two processes that start together from both finding the place empty.
///
/// Anyone who can read the folder can lock it, so this waits only a second.
fn lock_folder(path: &Path) -> Option<File> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = File::open(folder.unwrap_or(Path::new(".")).join(".")).ok()?;
    for _ in 0..200 {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
            _ => break,
        }
    }
    Some(folder)
}

fn other_user() -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        "it belongs to another user: run as that user or as root",
    )
}
