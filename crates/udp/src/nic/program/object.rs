//! The compiled object: making its maps, and loading its programs against them.

use std::{
    error::Error,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use aya::maps::{Map, MapData, MapError};
use aya_obj::Object;

use crate::sys;

/// The program's name, as `ip link` shows it.
pub(crate) const NAME: &str = "quinn_xdp";
/// The name of the program on a hook that several processes share.
pub(crate) const DISPATCHER: &str = "quinn_xdp_share";

/// Built from `xdp-ebpf` by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("quinn_xdp.o");

/// Some of the object's maps, by name. Clones refer to the same ones.
#[derive(Clone, Default)]
pub(super) struct Maps(Vec<(&'static str, Arc<MapData>)>);

impl Maps {
    /// Makes further maps, each with its size unless the object's is right.
    pub(super) fn with(mut self, maps: &[(&'static str, Option<u32>)]) -> io::Result<Self> {
        let mut object = Object::parse(OBJECT).map_err(os_error)?;
        for &(name, entries) in maps {
            let mut map = object.maps.remove(name).ok_or(io::ErrorKind::NotFound)?;
            map.set_max_entries(entries.unwrap_or(map.max_entries()));
            self.0.push((name, Arc::new(MapData::create(map, name, None).map_err(os_error)?)));
        }
        Ok(self)
    }

    pub(super) fn descriptor(&self, name: &str) -> io::Result<BorrowedFd<'_>> {
        let map = self.0.iter().find(|(other, _)| *other == name);
        Ok(map.ok_or(io::ErrorKind::NotFound)?.1.fd().as_fd())
    }

    /// A handle of its own on one of them.
    pub(super) fn typed<M: TryFrom<Map, Error = MapError>>(&self, name: &str) -> io::Result<M> {
        let data = MapData::from_fd(self.descriptor(name)?.try_clone_to_owned()?);
        data.and_then(Map::from_map_data).and_then(M::try_from).map_err(os_error)
    }
}

/// Loads one program. With `frags`, drivers may give it packets in several buffers.
///
/// aya's own load leaves the program without a name, unless the caller has `CAP_PERFMON`.
pub(super) fn load<'a>(
    name: &str,
    frags: bool,
    map_named: impl Fn(&str) -> BorrowedFd<'a>,
) -> io::Result<OwnedFd> {
    let mut object = Object::parse(OBJECT).map_err(os_error)?;
    let maps = std::mem::take(&mut object.maps);
    let maps = maps.iter().map(|(name, map)| (name.as_str(), map_named(name).as_raw_fd(), map));
    let sections = object.functions.keys().map(|&(section, _)| section).collect();
    object.relocate_maps(maps, &sections).map_err(os_error)?;
    object.relocate_calls(&sections).map_err(os_error)?;
    let program = object.programs.get(name).ok_or(io::ErrorKind::NotFound)?;
    let function = object.functions.get(&program.function_key()).ok_or(io::ErrorKind::NotFound)?;
    sys::load_xdp(name, &function.instructions, &program.license, frags)
}

/// Keeps aya's message, with the kind of the system error beneath it.
pub(super) fn os_error(error: impl Error + 'static) -> io::Error {
    let mut causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => io::Error::new(cause.kind(), format!("{error}: {cause}")),
        None => io::Error::other(error.to_string()),
    }
}
