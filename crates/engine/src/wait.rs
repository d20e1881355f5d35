//! The ways to wait for packets.

use std::{error::Error, fmt, str::FromStr};

/// How a socket waits for packets. Other tasks keep running in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Spin briefly after traffic while that makes the packets come faster, as it does when a peer
    /// waits for each reply. Otherwise sleep at once.
    #[default]
    Adaptive,
    /// Sleep at once. This uses the least CPU.
    Block,
    /// Never sleep. This takes a whole core.
    Spin,
    /// Never sleep, and run the driver's poll on this core. Spins where the driver cannot.
    BusyPoll,
    /// Run the driver's poll with its interrupts suspended while packets keep coming, and
    /// otherwise sleep.
    ///
    /// It needs Linux 6.15 and the device settings that `qxdp doctor` prints. Without them it logs
    /// why, and is `Adaptive`.
    IrqSuspend,
}

impl Wait {
    /// The name of each mode, in the order in which they are declared.
    #[doc(hidden)]
    pub const NAMES: [&str; 5] = ["adaptive", "block", "spin", "busy-poll", "irq-suspend"];
    const ALL: [Self; 5] =
        [Self::Adaptive, Self::Block, Self::Spin, Self::BusyPoll, Self::IrqSuspend];
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize])
    }
}

/// Reads a mode as it prints. Case does not matter, and `_` is the same as `-`.
impl FromStr for Wait {
    type Err = UnknownWait;

    fn from_str(text: &str) -> Result<Self, UnknownWait> {
        let name = text.trim().replace('_', "-").to_ascii_lowercase();
        Self::ALL.into_iter().find(|wait| wait.to_string() == name).ok_or(UnknownWait)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Wait {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Wait {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// The text names no wait mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownWait;

impl fmt::Display for UnknownWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "that is no wait mode: use one of {}", Wait::NAMES.join(", "))
    }
}

impl Error for UnknownWait {}
