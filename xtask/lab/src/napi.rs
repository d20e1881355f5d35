//! Does what `ynl --family netdev --do napi-set` does, since Debian 12 has no `ynl`.

use std::{io, os::fd::OwnedFd};

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice::name_to_index,
    netlink, recv, send, socket_with,
};

/// The length of `nlmsghdr`.
const NETLINK_HEADER_BYTES: usize = 16;
/// The length of `nlmsghdr` and `genlmsghdr` together.
const BOTH_HEADERS_BYTES: usize = 20;

/// Gives each NAPI instance of a device in this thread's namespace its `defer-hard-irqs`,
/// `gro-flush-timeout` and `irq-suspend-timeout`. It needs Linux 6.13.
///
/// # Errors
///
/// Fails without root, on an older kernel, or if there is no such device.
pub fn set_napi(device: &str, settings: [u32; 3]) -> io::Result<()> {
    const CONTROLLER: u16 = 16;
    const GET_FAMILY: u8 = 3;
    const FAMILY_ID: u16 = 1;
    const FAMILY_NAME: u16 = 2;
    const GET_NAPI: u8 = 11;
    const SET_NAPI: u8 = 14;
    const IFINDEX: u16 = 1;
    const NAPI_ID: u16 = 2;
    const SETTINGS: [u16; 3] = [5, 6, 7];

    let socket = socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::GENERIC),
    )?;
    let ifindex = name_to_index(&socket, device)?.to_ne_bytes();
    let family = ask(&socket, CONTROLLER, GET_FAMILY, false, &[(FAMILY_NAME, b"netdev\0")])?;
    let family = family.first().and_then(|reply| attribute::<2>(reply, FAMILY_ID));
    let family = u16::from_ne_bytes(family.ok_or(io::ErrorKind::InvalidData)?);
    for napi in ask(&socket, family, GET_NAPI, true, &[(IFINDEX, &ifindex)])? {
        let id = attribute::<4>(&napi, NAPI_ID).ok_or(io::ErrorKind::InvalidData)?;
        let values = settings.map(u32::to_ne_bytes);
        let mut request = vec![(NAPI_ID, &id[..])];
        request.extend(SETTINGS.into_iter().zip(values.iter().map(|value| &value[..])));
        ask(&socket, family, SET_NAPI, false, &request)?;
    }
    Ok(())
}

/// Sends a generic netlink request, and returns the attributes of each reply.
fn ask(
    socket: &OwnedFd,
    family: u16,
    command: u8,
    is_dump: bool,
    attributes: &[(u16, &[u8])],
) -> io::Result<Vec<Vec<u8>>> {
    use nix::libc::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST};

    let flags = (NLM_F_REQUEST | if is_dump { NLM_F_DUMP } else { NLM_F_ACK }) as u16;
    // The headers hold the length, which is filled in below, the family, the flags, a sequence
    // number and a port of zero, the command, and its version.
    let mut request =
        [&[0; 4][..], &family.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &[command, 1, 0, 0]]
            .concat();
    for (kind, value) in attributes {
        request.extend([4 + value.len() as u16, *kind].map(u16::to_ne_bytes).as_flattened());
        request.extend(*value);
        request.resize(request.len().next_multiple_of(4), 0);
    }
    let len = request.len() as u32;
    request[..4].copy_from_slice(&len.to_ne_bytes());
    send(socket, &request, SendFlags::empty())?;

    let mut replies = Vec::new();
    let mut buffer = vec![0; 1 << 16];
    loop {
        let (len, _) = recv(socket, &mut buffer, RecvFlags::empty())?;
        let mut rest = &buffer[..len];
        while let Some(len) = bytes_at(rest, 0).map(|len| u32::from_ne_bytes(len) as usize) {
            if bytes_at(rest, 4) != Some(family.to_ne_bytes()) {
                // A message of another type is the last, and has an error number or 0.
                return match bytes_at(rest, NETLINK_HEADER_BYTES).map_or(0, i32::from_ne_bytes) {
                    0 => Ok(replies),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            replies.push(rest[BOTH_HEADERS_BYTES..len].to_vec());
            rest = &rest[len..];
        }
    }
}

fn attribute<const N: usize>(mut attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    while bytes_at(attributes, 2)? != kind.to_ne_bytes() {
        let len = usize::from(u16::from_ne_bytes(bytes_at(attributes, 0)?));
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
    bytes_at(attributes, 4)
}

fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}
