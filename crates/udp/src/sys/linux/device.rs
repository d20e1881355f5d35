//! Reading a device's driver, queues and offloads through ioctls, which need no capability.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::socket::check;

const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_STRINGS: u32 = 0x1b;
const GET_STRING_COUNTS: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const GET_CHANNELS: u32 = 0x3c;
const FEATURE_NAMES: u32 = 4;
/// The words in one of ethtool's strings.
const STRING_WORDS: usize = 8;
/// The words in the largest reply of fixed size.
const REPLY_WORDS: usize = 49;

/// What `ethtool -l` shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Channels {
    pub(crate) rx: u32,
    pub(crate) tx: u32,
    pub(crate) max_rx: u32,
    pub(crate) max_tx: u32,
    /// Each channel has a queue for both directions, so `ethtool -L` takes `combined`.
    pub(crate) combined: bool,
}

/// Asks about a device of the namespace that this was made in.
pub(crate) struct Ethtool {
    socket: OwnedFd,
    device: String,
}

impl Ethtool {
    /// Prepares to ask about the named device, in this thread's network namespace.
    pub(crate) fn new(device: &str) -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket, device: device.into() })
    }

    /// The driver's name and version.
    pub(crate) fn driver(&self) -> io::Result<(String, String)> {
        let words = self.get(&[GET_DRIVER], REPLY_WORDS)?;
        Ok((text(&words[1..][..STRING_WORDS]), text(&words[1 + STRING_WORDS..][..STRING_WORDS])))
    }

    pub(crate) fn channels(&self) -> io::Result<Channels> {
        let words = self.get(&[GET_CHANNELS], REPLY_WORDS)?;
        // `ethtool_channels` has the command, four maxima and four counts. Each four are for receiving,
        // for sending, for other uses and for both directions.
        let most = &words[1..5];
        let used = &words[5..9];
        Ok(Channels {
            rx: used[0].saturating_add(used[3]),
            tx: used[1].saturating_add(used[3]),
            max_rx: most[0].max(most[3]),
            max_tx: most[1].max(most[3]),
            combined: used[3] > 0,
        })
    }

    /// The entries in the device's own receive ring.
    pub(crate) fn rx_descriptors(&self) -> io::Result<u32> {
        // `ethtool_ringparam` has the command and four maxima before `rx_pending`.
        Ok(self.get(&[GET_RINGS], REPLY_WORDS)?[5])
    }

    /// The offloads that are on, by the kernel's names for them.
    pub(crate) fn features(&self) -> io::Result<Vec<String>> {
        // `ethtool_sset_info` has the count behind its mask, and `ethtool_gstrings` has three words
        // before the names.
        let count =
            self.get(&[GET_STRING_COUNTS, 0, 1 << FEATURE_NAMES, 0], REPLY_WORDS)?[4] as usize;
        let names =
            self.get(&[GET_STRINGS, FEATURE_NAMES, count as u32], 3 + count * STRING_WORDS)?;
        let blocks = count.div_ceil(32);
        let states = self.get(&[GET_FEATURES, blocks as u32], 2 + 4 * blocks)?;
        // `ethtool_gfeatures` has two words, and then four for each 32 features. The third is `active`.
        let is_active = |bit: usize| states[2 + 4 * (bit / 32) + 2] >> (bit % 32) & 1 != 0;
        let names = names[3..].chunks(STRING_WORDS).enumerate();
        Ok(names.filter(|&(bit, _)| is_active(bit)).map(|(_, name)| text(name)).collect())
    }

    /// Whether the device is up, with a carrier. Unlike the rest, this waits for no kernel lock.
    pub(crate) fn is_running(&self) -> io::Result<bool> {
        let fd = self.socket.as_raw_fd();
        let mut request = self.request(&mut [])?;
        // SAFETY: the call writes only to the request, where it sets the flags.
        let flags = unsafe {
            check(libc::ioctl(fd, libc::SIOCGIFFLAGS as _, &raw mut request) as isize)?;
            request.ifr_ifru.ifru_flags
        };
        Ok(i32::from(flags) & libc::IFF_RUNNING != 0)
    }

    /// The device's MTU.
    pub(crate) fn mtu(&self) -> io::Result<u32> {
        let fd = self.socket.as_raw_fd();
        let mut request = self.request(&mut [])?;
        // SAFETY: the call writes only to the request, where it sets the MTU.
        unsafe {
            check(libc::ioctl(fd, libc::SIOCGIFMTU as _, &raw mut request) as isize)?;
            Ok(request.ifr_ifru.ifru_mtu as u32)
        }
    }

    fn get(&self, command: &[u32], reply_len: usize) -> io::Result<Vec<u32>> {
        let mut words = command.to_vec();
        words.resize(reply_len, 0);
        let fd = self.socket.as_raw_fd();
        let mut request = self.request(&mut words)?;
        // SAFETY: each caller above states the size of its reply, which is fixed or follows from
        // the number of features. That number is a constant of the running kernel.
        check(unsafe { libc::ioctl(fd, libc::SIOCETHTOOL as _, &raw mut request) } as isize)?;
        Ok(words)
    }

    fn request(&self, words: &mut [u32]) -> io::Result<libc::ifreq> {
        let name = self.device.as_bytes();
        if name.len() >= libc::IFNAMSIZ {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(libc::ifreq {
            ifr_name: std::array::from_fn(|at| name.get(at).copied().unwrap_or(0) as _),
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() },
        })
    }
}

fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
    bytes.take_while(|&byte| byte != 0).map(char::from).collect()
}
