//! One connection's part of the budget.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::{Mutex, Notify, Semaphore},
    time::sleep,
};

use super::{Budget, Ceiling};
use crate::lock;

/// A connection with fewer responses than this, or less memory, asks for little.
const FEW_RESPONSES: usize = 4;
const LITTLE_MEMORY: usize = 512 << 10;
/// A connection makes progress by taking this much for each response that it has open.
const PROGRESS: usize = 1 << 10;

pub(crate) struct Account {
    budget: Arc<Budget>,
    responses: AtomicUsize,
    memory: AtomicUsize,
    descriptors: AtomicUsize,
    /// Milliseconds since the budget's epoch.
    progressed_at: AtomicU64,
    /// The bytes taken since then.
    taken: AtomicUsize,
    evicted: AtomicBool,
    eviction: Notify,
    /// Only one of its requests waits for a place at a time, and only one reads a folder.
    admission: Mutex<()>,
    listing: Mutex<()>,
}

impl Account {
    pub(crate) fn open(budget: &Arc<Budget>) -> Arc<Self> {
        let account = Arc::new(Self {
            budget: budget.clone(),
            responses: AtomicUsize::new(0),
            memory: AtomicUsize::new(0),
            descriptors: AtomicUsize::new(0),
            progressed_at: AtomicU64::new(0),
            taken: AtomicUsize::new(0),
            evicted: AtomicBool::new(false),
            eviction: Notify::new(),
            admission: Mutex::new(()),
            listing: Mutex::new(()),
        });
        account.note_progress();
        lock(&budget.accounts).insert(Arc::as_ptr(&account).addr(), Arc::downgrade(&account));
        account
    }

    /// Takes `memory` and a descriptor for a new response, if there is room.
    pub(crate) fn try_admit(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        let few = self.responses() < FEW_RESPONSES;
        let ceiling = if few { Ceiling::FIRST_RESPONSES } else { Ceiling::PRESSURE };
        let mut charge = self.try_take(memory.min(self.budget.memory.level(2)), 1, ceiling)?;
        charge.is_response = true;
        if self.responses.fetch_add(1, Relaxed) == 0 {
            self.budget.busy.fetch_add(1, Relaxed);
            self.note_progress();
        }
        Some(charge)
    }

    pub(crate) async fn admit(self: &Arc<Self>, memory: usize) -> Charge {
        let _turn = self.admission.lock().await;
        retry(|| self.try_admit(memory)).await
    }

    /// Takes memory for a response's data.
    pub(crate) async fn buffer(self: &Arc<Self>, memory: usize) -> Charge {
        let take = || {
            let little = self.memory.load(Relaxed) < LITTLE_MEMORY;
            let charge =
                self.try_take(memory, 0, if little { Ceiling::FULL } else { Ceiling::HIGH });
            // A connection is not to blame for the time that it waits for us.
            if charge.is_none() && little && self.responses() == 1 {
                self.note_progress();
            }
            charge
        };
        retry(take).await
    }

    /// Takes the descriptor of a TCP connection.
    pub(crate) async fn socket(self: &Arc<Self>) -> Charge {
        let charge = retry(|| self.try_take(0, 1, Ceiling::HIGH)).await;
        self.note_progress();
        charge
    }

    /// Runs `work` on another thread, so that a slow disk holds up only those who need it.
    pub(crate) async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        blocking(&self.budget.disk, work).await
    }

    /// Like [`on_disk`](Self::on_disk), for reading a folder into at most `memory` bytes.
    pub(crate) async fn list<T: Send + 'static>(
        self: &Arc<Self>,
        memory: usize,
        work: impl FnOnce(Charge) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let _turn = self.listing.lock().await;
        let charge = self.buffer(memory).await;
        blocking(&self.budget.listings, || work(charge)).await
    }

    /// Records that the transport has let go of so many bytes.
    fn note_taken(&self, bytes: usize) {
        if self.taken.fetch_add(bytes, Relaxed) + bytes >= PROGRESS * self.responses() {
            self.note_progress();
        }
    }

    pub(crate) fn responses(&self) -> usize {
        self.responses.load(Relaxed)
    }

    /// The time since it last made progress, or began or ended its responses.
    pub(crate) fn quiet_for(&self) -> Duration {
        self.budget.epoch.elapsed().saturating_sub(self.progressed_at())
    }

    /// Ends when the connection must be closed, to make room for others.
    pub(crate) async fn evicted(&self) {
        if !self.is_evicted() {
            self.eviction.notified().await;
        }
    }

    pub(super) fn evict(&self) {
        if !self.evicted.swap(true, Relaxed) {
            self.budget.evictions.fetch_add(1, Relaxed);
            self.eviction.notify_one();
        }
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.evicted.load(Relaxed)
    }

    /// Its memory and its descriptors.
    pub(super) fn holdings(&self) -> (usize, usize) {
        (self.memory.load(Relaxed), self.descriptors.load(Relaxed))
    }

    pub(super) fn progressed_at(&self) -> Duration {
        Duration::from_millis(self.progressed_at.load(Relaxed))
    }

    pub(super) fn set_progressed_at(&self, time: Duration) {
        self.progressed_at.store(time.as_millis() as u64, Relaxed);
        self.taken.store(0, Relaxed);
    }

    fn note_progress(&self) {
        self.set_progressed_at(self.budget.epoch.elapsed());
    }

    fn try_take(
        self: &Arc<Self>,
        memory: usize,
        descriptors: usize,
        ceiling: Ceiling,
    ) -> Option<Charge> {
        self.budget.try_take(memory, descriptors, ceiling).then(|| {
            self.memory.fetch_add(memory, Relaxed);
            self.descriptors.fetch_add(descriptors, Relaxed);
            Charge { account: self.clone(), memory, descriptors, is_response: false }
        })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        lock(&self.budget.accounts).remove(&std::ptr::from_ref(self).addr());
    }
}

/// Memory and descriptors that are held until this is dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    memory: usize,
    descriptors: usize,
    is_response: bool,
}

impl Charge {
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Gives back what it holds beyond these amounts.
    pub(crate) fn shrink_to(&mut self, memory: usize, descriptors: usize) {
        let memory = self.memory.saturating_sub(memory);
        let descriptors = self.descriptors.saturating_sub(descriptors);
        self.memory -= memory;
        self.descriptors -= descriptors;
        self.account.memory.fetch_sub(memory, Relaxed);
        self.account.descriptors.fetch_sub(descriptors, Relaxed);
        self.account.budget.memory.give_back(memory);
        self.account.budget.descriptors.give_back(descriptors);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0, 0);
        if self.is_response && self.account.responses.fetch_sub(1, Relaxed) == 1 {
            self.account.budget.busy.fetch_sub(1, Relaxed);
            self.account.note_progress();
        }
    }
}

/// A response's own charge, which lasts until the transport has let go of its last chunk.
pub(crate) struct Place {
    charge: Charge,
    released: AtomicU64,
}

impl Place {
    pub(crate) fn new(charge: Charge) -> Arc<Self> {
        Arc::new(Self { charge, released: AtomicU64::new(0) })
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.charge.account
    }

    /// Makes `data` a chunk of this response, which holds `charge` for as long as any of it lives.
    pub(crate) fn chunk(
        self: &Arc<Self>,
        data: impl AsRef<[u8]> + Send + 'static,
        charge: Option<Charge>,
    ) -> Bytes {
        Bytes::from_owner(Chunk { data, place: self.clone(), _charge: charge })
    }

    /// The bytes of the chunks that are gone. quinn keeps each until it is acknowledged.
    pub(crate) fn released(&self) -> u64 {
        self.released.load(Relaxed)
    }
}

struct Chunk<T: AsRef<[u8]>> {
    data: T,
    place: Arc<Place>,
    _charge: Option<Charge>,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Chunk<T> {
    fn as_ref(&self) -> &[u8] {
        self.data.as_ref()
    }
}

impl<T: AsRef<[u8]>> Drop for Chunk<T> {
    fn drop(&mut self) {
        let len = self.data.as_ref().len();
        self.place.released.fetch_add(len as u64, Relaxed);
        self.place.account().note_taken(len);
    }
}

/// Tries ever more rarely. A queue would put a modest connection behind every greedy one.
async fn retry(mut attempt: impl FnMut() -> Option<Charge>) -> Charge {
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(charge) = attempt() {
            return charge;
        }
        sleep(pause).await;
        pause = (2 * pause).min(Duration::from_millis(250));
    }
}

async fn blocking<T: Send + 'static>(
    threads: &Arc<Semaphore>,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let permit = threads.clone().acquire_owned().await.map_err(io::Error::other)?;
    tokio::task::spawn_blocking(move || (work(), permit).0).await?
}
