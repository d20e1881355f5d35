//! Finds out whose XDP program has an interface, and how to be rid of it.

use std::{
    fs, io,
    path::Path,
    time::{Duration, Instant},
};

use super::sharing;
use crate::{
    host::Link,
    nic::{
        device::quote,
        program::{DISPATCHER, NAME},
    },
};

/// A busy host has millions of descriptors to look through.
const SEARCH_TIME: Duration = Duration::from_secs(2);

/// The XDP program on an interface.
#[derive(Clone, Debug)]
pub struct Occupant {
    /// The program's name, where that can be read, and its id.
    pub program: String,
    /// How to be rid of the program.
    pub advice: String,
    /// The program is the dispatcher of processes that own some queues each.
    pub is_shared: bool,
    /// The program runs in generic mode.
    pub is_generic: bool,
}

impl Occupant {
    pub(crate) fn of(link: &Link) -> Option<Self> {
        let id = link.xdp_program?;
        let hook = if link.xdp_generic { "xdpgeneric" } else { "xdp" };
        let remove = format!("`ip link set dev {} {hook} off`", quote(&link.name));
        // A program that a BPF link holds goes only when the link does.
        let advice = match holder(id) {
            Holder::Process { id, name } => format!("stop process {id} ({name:?}), which holds it"),
            Holder::Nobody => format!(
                "no process in sight holds it, so run {remove}; if that is refused, unpin its \
                 link (`bpftool -f link`) or stop its process in another container"
            ),
            Holder::Hidden => format!(
                "stop the process that `sudo sh -c 'grep -lsx prog_id:.{id} /proc/*/fdinfo/*'` \
                 shows; a program that no process holds is pinned (`bpftool -f link`), or was \
                 attached with `ip link`, which also removes it"
            ),
        };
        let is_shared = sharing::is_shared(link.index);
        let otherwise = if is_shared {
            "or choose queues that nobody owns (--queues)"
        } else {
            "or have it call ours (--pin-program)"
        };
        let advice = format!("{advice}; {otherwise}");
        Some(Self { program: describe(id), advice, is_shared, is_generic: link.xdp_generic })
    }
}

enum Holder {
    Process {
        id: u32,
        name: String,
    },
    Nobody,
    /// Some processes could not be searched.
    Hidden,
}

/// Searches every process for a BPF link that holds the program.
fn holder(program: u32) -> Holder {
    let deadline = Instant::now() + SEARCH_TIME;
    let mut otherwise = Holder::Nobody;
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for id in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()) {
        let process = Path::new("/proc").join(id.to_string());
        let Ok(descriptors) = fs::read_dir(process.join("fd")) else {
            if process.exists() {
                otherwise = Holder::Hidden;
            }
            continue;
        };
        for descriptor in descriptors.flatten() {
            if Instant::now() > deadline {
                return Holder::Hidden;
            }
            match fs::read_link(descriptor.path()) {
                Ok(target) if target.as_os_str() == "anon_inode:bpf_link" => {}
                // A thread can list the descriptors of a process that has more capabilities than
                // itself, but cannot follow them.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    otherwise = Holder::Hidden;
                    break;
                }
                _ => continue,
            }
            let info = fs::read_to_string(process.join("fdinfo").join(descriptor.file_name()));
            if info.is_ok_and(|info| info.contains(&format!("\nprog_id:\t{program}\n"))) {
                let name = fs::read(process.join("comm")).unwrap_or_default();
                return Holder::Process { id, name: String::from_utf8_lossy(&name).trim().into() };
            }
        }
    }
    otherwise
}

/// Reading a program's name takes `CAP_SYS_ADMIN`.
fn describe(id: u32) -> String {
    let mut programs = aya::programs::loaded_programs().map_while(Result::ok);
    let program = programs.find(|program| program.id() == id);
    match program.as_ref().and_then(|program| program.name_as_str()) {
        Some(name @ (NAME | DISPATCHER)) => {
            format!("{name:?} (id {id}, another user of quinn-xdp)")
        }
        Some("") | None => format!("with id {id}"),
        Some(name) => format!("{name:?} (id {id})"),
    }
}
