//! Versions of the kernel and of drivers.

/// A major and a minor version.
pub(crate) type Version = (u32, u32);

pub(crate) fn kernel_version() -> Version {
    parse_version(&rustix::system::uname().release().to_string_lossy())
}

pub(crate) fn parse_version(text: &str) -> Version {
    let mut parts = text.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    (parts.next().unwrap_or(0), parts.next().unwrap_or(0))
}
