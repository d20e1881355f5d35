//! Reading a device's driver, queues and offloads through the ethtool ioctl.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::check;

const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_FLAGS: u32 = 0x25;
const GET_CHANNELS: u32 = 0x3c;

pub(crate) struct Ethtool<'a> {
    socket: OwnedFd,
    device: &'a str,
}

impl<'a> Ethtool<'a> {
    pub(crate) fn new(device: &'a str) -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket, device })
    }

    pub(crate) fn driver(&self) -> io::Result<String> {
        let words = self.get(GET_DRIVER)?;
        let bytes = words[1..9].iter().flat_map(|word| word.to_ne_bytes());
        Ok(bytes.take_while(|&byte| byte != 0).map(char::from).collect())
    }

    /// The receive and transmit queues in use.
    pub(crate) fn queues(&self) -> io::Result<(u32, u32)> {
        let [_, _, _, _, _, rx, tx, _, combined, ..] = self.get(GET_CHANNELS)?;
        Ok((rx + combined, tx + combined))
    }

    /// The entries in the device's own receive ring.
    pub(crate) fn rx_descriptors(&self) -> io::Result<u32> {
        Ok(self.get(GET_RINGS)?[5])
    }

    /// The `ETH_FLAG_*` bits.
    pub(crate) fn flags(&self) -> io::Result<u32> {
        Ok(self.get(GET_FLAGS)?[1])
    }

    fn get(&self, command: u32) -> io::Result<[u32; 64]> {
        let mut words = [0; 64];
        words[0] = command;
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() },
        };
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(self.device.bytes())
        {
            *to = from as _;
        }
        let fd = self.socket.as_raw_fd();
        // SAFETY: each command above has a reply of fixed size, the largest being 196 bytes.
        check(unsafe { libc::ioctl(fd, libc::SIOCETHTOOL as _, &raw mut request) } as isize)?;
        Ok(words)
    }
}
