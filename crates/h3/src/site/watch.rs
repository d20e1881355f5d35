//! Counts what happens to the files that are being sent, through one inotify instance.

use std::{
    collections::HashMap,
    fs::File,
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd},
    sync::{LazyLock, Mutex},
};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::lock;

static WATCHES: LazyLock<Option<Mutex<Watches>>> = LazyLock::new(|| {
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    Some(Mutex::new(Watches { inotify, files: HashMap::new() }))
});

#[derive(Clone, Copy, Default)]
pub(super) struct Events {
    pub(super) writes: u64,
    /// Renames, links and changes of permission.
    pub(super) others: u64,
}

/// One response's interest in its file.
pub(super) struct Watch {
    watches: &'static Mutex<Watches>,
    descriptor: i32,
    /// The file's events before this watch began.
    earlier: Events,
}

impl Watch {
    /// `None` if the user has no watch left.
    pub(super) fn new(file: &File) -> Option<Self> {
        let watches = WATCHES.as_ref()?;
        let mut all = lock(watches);
        let flags = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let descriptor = inotify::add_watch(&all.inotify, path, flags).ok()?;
        all.read_events();
        let watched = all.files.entry(descriptor).or_default();
        watched.users += 1;
        Some(Self { watches, descriptor, earlier: watched.events })
    }

    /// The events since this watch began.
    pub(super) fn events(&self) -> Events {
        let mut all = lock(self.watches);
        all.read_events();
        let now = all.files[&self.descriptor].events;
        Events {
            writes: now.writes - self.earlier.writes,
            others: now.others - self.earlier.others,
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let all = &mut *lock(self.watches);
        if let Some(watched) = all.files.get_mut(&self.descriptor) {
            watched.users -= 1;
            if watched.users == 0 {
                all.files.remove(&self.descriptor);
                _ = inotify::remove_watch(&all.inotify, self.descriptor);
            }
        }
    }
}

struct Watches {
    inotify: OwnedFd,
    /// The key is the watch descriptor, which inotify gives to all opens of one file alike.
    files: HashMap<i32, WatchedFile>,
}

#[derive(Default)]
struct WatchedFile {
    users: usize,
    events: Events,
}

impl Watches {
    fn read_events(&mut self) {
        /// Four times what the kernel queues by default, so that a busy writer cannot hold us.
        const MAX_EVENTS: usize = 65_536;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        for _ in 0..MAX_EVENTS {
            let Ok(event) = reader.next() else {
                return;
            };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                break;
            }
            let Some(watched) = self.files.get_mut(&event.wd()) else {
                continue;
            };
            if event.events().contains(ReadFlags::MODIFY) {
                watched.events.writes += 1;
            } else {
                watched.events.others += 1;
            }
        }
        // Some events were lost or are still unread, so any file may have been written to.
        for watched in self.files.values_mut() {
            watched.events.writes += 1;
        }
    }
}
