//! Puts a whole download in the place of its target.
//!
//! A rename cannot leave half a file. But the target must stay what curl would leave, with its
//! owner, its other names and its attributes, so where a rename would lose those we copy into it.

use std::{
    fs::{self, File},
    io::{self, Seek},
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
    sync::{Mutex, PoisonError},
};

use anyhow::{Result, ensure};
use rustix::{
    fs::{Access, AtFlags, CWD, FallocateFlags, accessat, fallocate, listxattr},
    io::Errno,
};

/// Whether a copy may begin. It is locked during one.
static MAY_COPY: Mutex<bool> = Mutex::new(true);

/// Waits for a copy that is under way and allows no other, since ending the process would leave
/// the target half old.
pub(super) fn end_copying() {
    *MAY_COPY.lock().unwrap_or_else(PoisonError::into_inner) = false;
}

/// Fails now for a target that could not be replaced after the download.
pub(super) fn check(target: &Path) -> Result<()> {
    ensure!(write_access(target) != Err(Errno::ROFS), "{target:?} is mounted read-only: change -o");
    Ok(())
}

pub(super) fn is_writable(target: &Path) -> bool {
    write_access(target).is_ok()
}

/// `file` is `part`, open for reading.
pub(super) fn replace(target: &Path, part: &Path, file: &File) -> io::Result<()> {
    file.sync_data()?;
    let Ok(old) = fs::metadata(target) else {
        return fs::rename(part, target);
    };
    let new = file.metadata()?;
    let same_owner = (new.uid(), new.gid()) == (old.uid(), old.gid());
    let rename_loses_nothing = old.nlink() == 1
        && !has_attributes(target)
        && (same_owner || fchown(file, Some(old.uid()), Some(old.gid())).is_ok());
    let can_copy = is_writable(target);
    if rename_loses_nothing || !can_copy {
        let renamed =
            file.set_permissions(old.permissions()).and_then(|()| fs::rename(part, target));
        // A mount point cannot be renamed over, but can be copied into.
        if renamed.is_ok() || !can_copy {
            return renamed;
        }
    }
    copy_into(target, file, new.len())?;
    fs::remove_file(part)
}

fn copy_into(target: &Path, mut source: &File, len: u64) -> io::Result<()> {
    let may_copy = MAY_COPY.lock().unwrap_or_else(PoisonError::into_inner);
    if !*may_copy {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let mut target = File::options().write(true).open(target)?;
    // A full disk should show before the first byte is overwritten.
    if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) =
        fallocate(&target, FallocateFlags::KEEP_SIZE, 0, len)
    {
        return Err(full.into());
    }
    source.rewind()?;
    io::copy(&mut source, &mut target)?;
    target.set_len(len)?;
    target.sync_data()
}

/// Whether a file has extended attributes, which include access control lists.
///
/// Labels do not count, since a security module gives one to every file.
fn has_attributes(path: &Path) -> bool {
    let mut names = [0; 4096];
    match listxattr(path, &mut names[..]) {
        Ok(len) => names[..len]
            .split(|&byte| byte == 0)
            .any(|name| !name.is_empty() && !name.starts_with(b"security.")),
        Err(error) => error == Errno::RANGE,
    }
}

fn write_access(path: &Path) -> rustix::io::Result<()> {
    accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS)
}
